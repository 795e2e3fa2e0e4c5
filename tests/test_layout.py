import os
import subprocess
import sys

import pytest

GRADIENTS_MATCH = """
import copy
import torch
from torch import nn
from arena.training.layout import to_channels_last

torch.manual_seed(0)
for width in range(1, 18):
    plain = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, 16, 1, stride=2))
    fast, x = copy.deepcopy(plain), torch.randn(16, 3, 32, 32)
    to_channels_last(fast, x.device)
    assert fast[0].weight.is_contiguous(memory_format=torch.channels_last)
    fast(x).square().mean().backward()
    plain.double()(x.double()).square().mean().backward()
    for ours, exact in zip(fast.parameters(), plain.parameters()):
        torch.testing.assert_close(ours.grad, exact.grad.float(), rtol=1e-3, atol=1e-5)
"""


@pytest.mark.slow
def test_narrow_strided_shortcuts_get_the_right_gradients_on_avx2():
    # The instruction set is chosen once per process.
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    played = subprocess.run([sys.executable, "-c", GRADIENTS_MATCH], env=environment, timeout=120)
    assert played.returncode == 0
