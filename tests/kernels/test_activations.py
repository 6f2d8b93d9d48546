import torch
import torch.nn.functional as F

from vlm.kernels.activations import activate


def test_gelu_without_a_gradient_equals_torchs():
    x = torch.cat([torch.linspace(-12, 12, 1001), torch.tensor([-1e30, -1e4, 1e4, 1e30])])
    torch.testing.assert_close(activate("gelu_tanh", x), F.gelu(x.double(), approximate="tanh").float())
