"""The ways to run a workload. Each peer gets its fastest usual recipe, ostinato the stock step."""

import torch


class NotApplicable(Exception):
    """The engine is not made for this kind of workload."""


def eager(work):
    return work.step(work.model)


def trace(work):
    with torch.set_grad_enabled(work.differentiates):
        module = torch.jit.trace(work.model, work.inputs, check_trace=False)
    return work.step(module if work.model.training else torch.jit.freeze(module), fused=True)


def inductor(work, **options):
    options["freezing"] = not work.differentiates
    return work.step(torch.compile(work.model, options=options), fused=True)


def inductor_cpp(work):
    return inductor(work, cpp_wrapper=True)


def onnxruntime(work):
    if work.differentiates:
        raise NotApplicable
    session = onnx_session(work.model, work.inputs)
    feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), work.inputs)}
    return lambda *inputs: session.run(None, feed)


def onnx_session(model, inputs, **exporting):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(_as_onnx(model, inputs, **exporting), options)


def openvino(work):
    import openvino

    # It would compute float64 as float32, and merge equal draws into one.
    if work.differentiates or any(x.dtype == torch.float64 for x in work.inputs):
        raise NotApplicable
    if b"Random" in (exported := _as_onnx(work.model, work.inputs)):
        raise NotApplicable
    core = openvino.Core()
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = core.compile_model(core.read_model(exported), "CPU", options).create_infer_request()
    feed = [x.numpy() for x in work.inputs]
    return lambda *inputs: request.infer(feed, share_inputs=True)


def _as_onnx(model, inputs, **exporting):
    program = torch.onnx.export(model, inputs, verbose=False, **exporting)
    return program.model_proto.SerializeToString()


def ostinato(work, **options):
    import ostinato

    return ostinato.jit(eager(work), **options)


def philox(work):
    return ostinato(work, rng="philox")


def frozen(work):
    import ostinato

    if work.differentiates or work.model.training:
        raise NotApplicable
    with torch.no_grad():
        module = ostinato.freeze(ostinato.trace(work.model, work.inputs))
    step = work.step(module)
    step.module = module
    return step


PEERS = {f.__name__: f for f in (eager, trace, inductor, inductor_cpp, onnxruntime, openvino)}
PRODUCTS = {each.__name__: each for each in (ostinato, philox, frozen)}
ENGINES = PEERS | PRODUCTS
