"""The programs that are timed, by group and by name."""

from benchmarks.workloads import held_out, large, small, varied

GROUPS = {
    "small": [
        small.ppo_train,
        small.lstm_train,
        small.pinn_train,
        small.vae_train,
        small.gpt_tiny_train,
        small.ode_solve,
        small.policy_act,
        small.hmc_leapfrog,
    ],
    "varied": [
        varied.odd_double_train,
        varied.graph_train,
        varied.flow_train,
        varied.gru_train,
        varied.nbody_steps,
        varied.autoencoder_train,
    ],
    "large": [
        large.rand_chain,
        large.gpt_train,
        large.cnn_train,
        large.minilm_embed,
        large.resnet50_classify,
    ],
    "held_out": [
        held_out.wide_encoder,
        held_out.narrow_encoder,
        held_out.vit_classify,
        held_out.mobilenet_classify,
        held_out.wide_mlp_train,
    ],
}
WORKLOADS = {make.__name__: make for group in GROUPS.values() for make in group}
