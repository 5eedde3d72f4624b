from pathlib import Path


def test_processes_share_a_loaders_batches_and_resume_them(tmp_path, launch):
    launch.job(2, Path(__file__).with_name("loaders.py"), tmp_path)
