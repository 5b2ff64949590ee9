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

    exported = torch.onnx.export(model, inputs, verbose=False, **exporting).model_proto
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(exported.SerializeToString(), options)


def ostinato(work, **options):
    import ostinato

    return ostinato.jit(eager(work), **options)


def philox(work):
    return ostinato(work, rng="philox")


PEERS = {each.__name__: each for each in (eager, trace, inductor, inductor_cpp, onnxruntime)}
PRODUCTS = {each.__name__: each for each in (ostinato, philox)}
ENGINES = PEERS | PRODUCTS
