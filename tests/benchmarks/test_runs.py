import pytest

from benchmarks.runs import QUALITY_SETTINGS, keeps_quality


@pytest.mark.parametrize(
    ("last_setting", "is_kept"), [((4.06, 4.95), True), ((4.06, 5.05), False), ((3.94, 4.95), False)]
)
def test_a_bias_in_the_final_loss_fails_and_scatter_does_not(last_setting, is_kept):
    seeds = [
        dict.fromkeys(QUALITY_SETTINGS, baseline) | {QUALITY_SETTINGS[-1]: last}
        for baseline, last in zip((4.0, 5.0), last_setting, strict=True)
    ]
    assert keeps_quality(seeds) == is_kept
