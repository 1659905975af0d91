import os

from gradtool.storage.cache_folder import trim_cache
from gradtool.storage.file_cache import FileCache


def test_the_least_recently_used_run_goes_first(private_cache, monkeypatch):
    def save(name):
        cache = FileCache([name], None)
        cache.put("key", ((), bytes(400_000)))
        assert cache.save() is None

    def age_all():
        for path in private_cache.glob("steps/*"):
            os.utime(path, (0, path.stat().st_mtime - 60))

    monkeypatch.setenv("GRADTOOL_CACHE_MB", "1")
    for name in "ab":
        save(name)
        age_all()
    assert FileCache(["a"], None).get("key")
    save("c")
    assert [name for name in "abc" if FileCache([name], None).get("key")] == ["a", "c"]


def test_running_jobs_and_the_user_s_files_are_spared(private_cache, monkeypatch):
    ended, running = (private_cache / f"cluster/results/{digit * 32}/0.pickle" for digit in "ab")
    log, foreign = private_cache / "cluster/logs-abcd_123/0.err", private_cache / "steps/model.bin"
    for path in (ended, running, log, foreign):
        path.parent.mkdir(parents=True)
        path.write_bytes(b"data")
    for path in (ended.parent, log.parent, foreign):
        os.utime(path, (0, 0))
    monkeypatch.setenv("GRADTOOL_CACHE_MB", "0")
    trim_cache()
    assert [path.exists() for path in (ended, running, log, foreign)] == [False, True, False, True]
