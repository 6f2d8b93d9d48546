"""Which row of one prediction file answers the same question as a row of another."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from vlm.errors import InputError
from vlm.evaluate.record import Record

Naming = Callable[[Record], Hashable]


def partners(ours: Sequence[Record], theirs: Sequence[Record]) -> list[int]:
    """The index in `theirs` for each of `ours`. Ids may be mere row numbers, so what is asked comes first."""
    by_id = all(any(record.id is not None for record in records) for records in (ours, theirs))
    namings: list[Naming] = []
    if all(any(record.question for record in records) for records in (ours, theirs)):
        namings.append(lambda record: (record.question, record.image_names, str(record.id)))
        namings.append(lambda record: (record.question, record.image_names))
    namings.append(lambda record: str(record.id) if by_id and record.id is not None else record.question)

    for naming in namings:
        our_keys, their_keys = _keys(ours, naming), _keys(theirs, naming)
        if our_keys.keys() == their_keys.keys():
            found = [their_keys[key] for key in our_keys]
            alone = [record for record, index in zip(ours, found, strict=True) if _unrelated(record, theirs[index])]
            if not alone:
                return found
        else:
            alone = [ours[index] for key, index in our_keys.items() if key not in their_keys]
            alone += [theirs[index] for key, index in their_keys.items() if key not in our_keys]
    raise InputError(
        f"A paired comparison needs the same questions and references in both files, but {len(alone)} rows have "
        f"no partner. The first is {alone[0].file}, row {alone[0].row}. Evaluate both on one question file."
    )


def _keys(records: Sequence[Record], naming: Naming) -> dict[Hashable, int]:
    """Rows that nothing tells apart are paired in their order."""
    seen = Counter[Hashable]()
    keys: dict[Hashable, int] = {}
    for index, record in enumerate(records):
        seen[key := (naming(record), record.answers)] += 1
        keys[key, seen[key]] = index
    return keys


def _unrelated(one: Record, other: Record) -> bool:
    """Another program may wrap the question in a prompt, reword it, or call the image differently."""
    same_question = one.gist in other.question.casefold() or other.gist in one.question.casefold()
    return not same_question and not (one.images and one.image_names == other.image_names)
