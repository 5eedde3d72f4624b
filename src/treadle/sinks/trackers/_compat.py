"""What the trackers' libraries offer no public way to do."""

import contextlib
import sqlite3
from pathlib import Path


def move_mlflow_artifacts(database: Path, folder: Path, tag: str) -> None:
    """Point a store's runs at `folder`. MLflow records absolute paths, and a run may be moved.

    The user may work in that store too. So only what lay in a local folder of that name moves,
    and of the runs only those that have the `tag`.
    """
    tagged = "run_uuid IN (SELECT run_uuid FROM tags WHERE key = :tag)"
    changes = (
        ("experiments", "artifact_location", "experiment_id", "TRUE"),
        ("runs", "artifact_uri", "experiment_id || '/' || run_uuid || '/artifacts'", tagged),
    )
    with contextlib.closing(sqlite3.connect(database)) as store, store:
        for table, column, place, is_ours in changes:
            store.execute(
                f"UPDATE {table} SET {column} = :root || {place} "
                f"WHERE {is_ours} AND {column} != :root || {place} "
                f"AND {column} LIKE '%/' || :name || '/' || {place} "
                f"AND ({column} LIKE 'file:%' OR {column} NOT LIKE '%:/%')",
                {"root": f"{folder.as_uri()}/", "name": folder.name, "tag": tag},
            )
