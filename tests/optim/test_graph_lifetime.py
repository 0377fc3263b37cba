"""A CUDA graph holds references to the models and the optimizers that it uses."""

import gc
import weakref

import pytest
import torch
from torch import nn

import ohmtorch as om
from ohmtorch.optim.graph_lifetime import keep_alive, wrap_graph_class


class FakeGraph:
    """Replaces `torch.cuda.CUDAGraph`, so that no GPU is needed."""

    def capture_begin(self):
        pass

    def capture_end(self):
        pass


wrap_graph_class(FakeGraph)


def make_batch_norm_model():
    return nn.Sequential(nn.Sequential(om.AnalogLinear(3, 4)), nn.BatchNorm1d(4, affine=False))


def capture_call(model, *used_objects):
    graph = FakeGraph()
    graph.capture_begin()
    model(torch.randn(2, 3))
    for used_object in used_objects:
        keep_alive(used_object)
    graph.capture_end()
    return graph


def test_graph_keeps_the_called_model_and_the_optimizer_for_its_lifetime():
    model = make_batch_norm_model()
    optimizer = torch.optim.SGD(model.parameters())
    earlier_graph = capture_call(model, model[0][0], optimizer)
    graph = capture_call(model, model[0][0], optimizer)
    references = weakref.ref(model[1].running_var), weakref.ref(optimizer)
    del model, optimizer, earlier_graph
    gc.collect()
    assert all(reference() is not None for reference in references)
    del graph
    gc.collect()
    assert all(reference() is None for reference in references)


def test_graph_keeps_no_other_model_and_leaves_no_hook():
    model = make_batch_norm_model()
    other_model = make_batch_norm_model()
    digital_model = nn.Linear(3, 2)
    graphs = [capture_call(model, model[0][0]), capture_call(digital_model)]
    other_model(torch.randn(2, 3))
    references = weakref.ref(other_model), weakref.ref(digital_model)
    del other_model, digital_model
    gc.collect()
    assert graphs
    assert all(reference() is None for reference in references)
    assert not nn.modules.module._global_forward_pre_hooks


def test_capture_neither_recompiles_a_compiled_model_nor_warns(recwarn):
    graphs = []
    model = torch.compile(nn.Linear(3, 2), backend=lambda graph, _: graphs.append(graph) or graph)
    model(torch.randn(2, 3))
    graph_count = len(graphs)
    recwarn.clear()
    capture_call(model)
    assert len(graphs) == graph_count == 1
    assert not recwarn.list


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("has_optimizer_step", [True, False])
def test_captured_step_keeps_digital_buffers_alive_as_long_as_the_graph(has_optimizer_step):
    model = make_batch_norm_model().cuda()
    inputs = torch.randn(8, 3, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def run_step():
        optimizer.zero_grad()
        model(inputs)[0].sum().backward()
        if has_optimizer_step:
            optimizer.step()

    run_step()
    earlier_capture = torch.cuda.graph(torch.cuda.CUDAGraph())
    with earlier_capture:
        run_step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_step()
    batch_count_reference = weakref.ref(model[1].num_batches_tracked)
    model = optimizer = earlier_capture = None
    gc.collect()
    graph.replay()
    assert batch_count_reference().item() == 2
    del graph
    gc.collect()
    assert batch_count_reference() is None
