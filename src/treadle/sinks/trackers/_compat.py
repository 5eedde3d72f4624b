"""What the trackers' libraries offer no public way to do."""

import contextlib
import sqlite3
from pathlib import Path


def move_mlflow_artifacts(database: Path, folder: Path) -> None:
    """Point a store's runs at `folder`. MLflow records absolute paths, and a run may be moved."""
    changes = (
        ("experiments", "artifact_location", ":root || experiment_id"),
        ("runs", "artifact_uri", ":root || experiment_id || '/' || run_uuid || '/artifacts'"),
    )
    with contextlib.closing(sqlite3.connect(database)) as store, store:
        for table, column, place in changes:
            store.execute(
                f"UPDATE {table} SET {column} = {place} WHERE {column} != {place}",
                {"root": f"{folder.as_uri()}/"},
            )
