"""Sum a feature over many files, keeping a cursor so that a stopped run goes on where it was.

python examples/resume.py 'train-*.tfrecord.gz' label progress.json
"""

import json
import sys
from pathlib import Path

import streamrec as sr


def total_of(source: str, feature: str, progress: Path, limit: int | None = None) -> int:
    total, cursor = 0, None
    if progress.exists():
        saved = json.loads(progress.read_text())
        total, cursor = saved["total"], sr.Cursor.from_json(saved["cursor"])
    with sr.read_batches(source, {feature: sr.Fixed("int64")}, resume=cursor, limit=limit) as batches:
        for batch in batches:
            total += int(batch[feature].sum())
            # The result and the cursor are replaced together, so each record counts exactly once.
            draft = progress.with_suffix(".draft")
            draft.write_text(json.dumps({"total": total, "cursor": batch.cursor.to_json()}))
            draft.replace(progress)
    return total


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    print(total_of(sys.argv[1], sys.argv[2], Path(sys.argv[3])))
