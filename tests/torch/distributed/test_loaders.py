def test_processes_share_a_loaders_batches_and_resume_them(tmp_path, launch):
    launch.job(2, "loaders.py", tmp_path)
