from copy import deepcopy

import pytest

from vlm.models import image_cap

FOUND = {}


@pytest.fixture
def remembered_caps(monkeypatch):
    """Counting the tokens of large images is a fifth of a tiny run, so it is done once for each processor."""
    lower = image_cap._lower

    def remembering(resizer, new_counter, cap):
        if (key := (resizer.to_json_string(), cap)) not in FOUND:
            FOUND[key] = lower(resizer, new_counter, cap), deepcopy(vars(resizer))
        fits, settings = FOUND[key]
        vars(resizer).update(deepcopy(settings))
        return fits

    monkeypatch.setattr(image_cap, "_lower", remembering)
