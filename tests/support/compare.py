import torch


def assert_same_tensors(actual, expected, rtol=1e-4):
    """Compares two dicts tensor by tensor. The floor follows the global norm, since some true gradients are zero."""
    assert actual.keys() == expected.keys()
    total = torch.stack([each.double().norm() for each in expected.values()]).norm()
    assert total > 0
    for name, wanted in expected.items():
        assert actual[name].shape == wanted.shape, name
        error = (actual[name].double() - wanted.double()).norm()
        assert error <= rtol * wanted.double().norm() + 1e-2 * rtol * total, f"{name} is off by {error:.3g}"
