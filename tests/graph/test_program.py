"""PyTorch running a graph, against the module that it came from."""

import copy

import pytest
import torch

from acclimate.bundle.manifest import LOGITS
from acclimate.graph.program import Program
from tests import nets


@pytest.mark.parametrize("name", ["plain", "group-norm", "transformer"])
def test_gradients_and_statistics_match_the_modules(exported, frames, name):
    module, bundle = exported(name)
    module = copy.deepcopy(module)
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train()
    module(nets.normalized(frames)).logsumexp(1).mean().backward()

    state = {name: torch.tensor(value) for name, value in bundle.source_state.tensors.items()}
    parameters = {n: state[n].requires_grad_() for n, _ in module.named_parameters() if n in state}
    program = Program(bundle.graph("trainable"), [LOGITS])
    program(torch.tensor(frames), state, batch_momentum=0.1)[0].logsumexp(1).mean().backward()
    for key, parameter in parameters.items():
        torch.testing.assert_close(
            parameter.grad, module.get_parameter(key).grad, atol=2e-4, rtol=1e-3
        )
    for key in state.keys() - parameters.keys():
        torch.testing.assert_close(state[key], module.get_buffer(key))
