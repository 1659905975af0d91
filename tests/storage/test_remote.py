"""URLs, against real servers on the loopback address."""

import base64
import itertools
import json
import os
import sys
from importlib.util import find_spec

import fsspec
import numpy as np
import pytest
import torch

import gradtool
from gradtool.storage import remote
from tests.formats.pickle_fuzzing import sample_distributed
from tests.runs.test_checkpoints import plain_loop
from tests.runs.test_output_folders import RUINED, SOUND, record, table, trainer_folder
from tests.storage.servers import HubHandler, s3_server, web_server
from tests.support import NAN, files_in, read, run_process, write, write_indexed

LARGE = {
    f"w{at}": np.random.default_rng(at).normal(size=size).astype("f4")
    for at, size in enumerate([3_000_000, 5, 70_000])
}


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(remote, "_PAUSES", (0, 0, 0))
    remote.forget()


@pytest.fixture(scope="module")
def s3():
    with s3_server() as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        system = fsspec.filesystem("s3")
        system.mkdir("bucket")
        yield system


@pytest.fixture
def web(tmp_path):
    with web_server(tmp_path) as server:
        yield server


@pytest.fixture(params=["s3", "http", "memory"])
def publish(request, tmp_path):
    """Makes what is in tmp_path readable at a URL, and returns that."""

    def published():
        if request.param == "http":
            return request.getfixturevalue("web").url
        system = request.getfixturevalue("s3") if request.param == "s3" else fsspec.filesystem("memory")
        url = f"{request.param}://bucket/{tmp_path.name}"
        system.pipe({f"{url}/{name}": data for name, data in files_in(tmp_path).items()})
        return url

    return published


def test_dumps_give_what_they_give_on_disk(cli, tmp_path, publish, tmp_path_factory):
    write(tmp_path / "one.safetensors", LARGE)
    write_indexed(tmp_path / "sharded", [{"a": [3]}, {"b": [4]}])
    torch.save({name: torch.tensor(values)[::2] for name, values in LARGE.items()}, tmp_path / "views.pt")
    sample_distributed(tmp_path / "distributed")
    url = publish()
    for command, name in itertools.product(
        ("norm", "stats", "info"), ("one.safetensors", "sharded", "views.pt", "distributed")
    ):
        there, here = (json.dumps(cli.json(command, f"{top}/{name}")) for top in (url, tmp_path))
        assert there.replace(url, "") == here.replace(str(tmp_path), "")
    assert cli.json("diff", f"{url}/one.safetensors", tmp_path / "one.safetensors")["identical"]
    out = tmp_path_factory.mktemp("out")
    assert cli("clip", f"{url}/sharded", "--max-norm", 2.5, "-o", out).code == 0
    assert (cli.total(out), list(read(out / "model-00001-of-00002.safetensors"))) == (2.5, ["a"])
    assert "no such object" in cli.error("norm", f"{url}/nothing.safetensors")


def test_runs_give_what_they_give_on_disk(cli, tmp_path, publish):
    record(
        trainer_folder(tmp_path / "trainer", SOUND[:45] + RUINED[:35], (20, 40, 80)) / "grads",
        SOUND[:45] + RUINED[:35],
        1,
    )
    (tmp_path / "plain").mkdir()
    plain_loop(tmp_path / "plain", 45)
    url = publish()
    for name in ("trainer", "plain", "plain/log.csv"):
        there, here = (json.dumps(cli.json("diagnose", f"{top}/{name}", code=1)) for top in (url, tmp_path))
        assert there.replace(url, "") == here.replace(str(tmp_path), "")
    assert gradtool.diagnose(f"{url}/plain").resume_from.path == f"{url}/plain/ckpt_40.pt"


def test_a_listing_of_several_pages(cli, s3, tmp_path):
    dump = write(tmp_path / "dump", {"w": [1]}).read_bytes()
    s3.pipe({f"bucket/paged/a{at}.txt": b"" for at in range(1001)} | {"bucket/paged/z.safetensors": dump})
    assert cli.total("s3://bucket/paged/") == 1


def test_info_fetches_only_headers(cli, tmp_path, web):
    write(tmp_path / "one.safetensors", LARGE)
    torch.save({name: torch.tensor(values) for name, values in LARGE.items()}, tmp_path / "one.pt")
    assert len(cli.json("info", f"{web.url}/one.safetensors", f"{web.url}/one.pt")["dumps"]) == 2
    assert web.sent < 20_000


def test_a_torch_save_file_takes_no_request_for_each_tensor(cli, tmp_path, web):
    torch.save({f"w{at}": torch.randn(at + 1) for at in range(100)}, tmp_path / "a.pt")
    requests = []
    web.admits = lambda request: not requests.append(request.path)
    assert cli("info", f"{web.url}/a.pt").code == 0
    assert len(requests) < 20
    assert cli.json("diff", f"{web.url}/a.pt", tmp_path / "a.pt")["identical"]


def test_a_dropped_connection_is_tried_again_and_then_is_an_error(cli, tmp_path, web):
    right, drops = cli.total(write(tmp_path / "a.safetensors", LARGE)), iter(range(3))
    web.meddle = lambda body: body[:1000] if len(body) > 10**5 and next(drops, None) is not None else body
    assert cli.total(f"{web.url}/a.safetensors") == right
    web.meddle = lambda body: body[: 10**5]
    assert "could not be read in 4 tries" in cli.error("norm", f"{web.url}/a.safetensors")


def test_an_object_that_changes_is_an_error(cli, tmp_path, web):
    def replace_it(body):
        if len(body) > 10**5:
            os.replace(
                write(tmp_path / f"next{id(body)}", {name: -values for name, values in LARGE.items()}), path
            )
        return body

    path, web.meddle = write(tmp_path / "a.safetensors", LARGE), replace_it
    assert "changed or was replaced" in cli.error("norm", f"{web.url}/a.safetensors")


@pytest.mark.parametrize("command", [["timeline"], ["norm", "--cluster", "local", "--jobs", 1]])
def test_nothing_is_reused_from_a_server_with_no_etag_and_no_time(cli, tmp_path, web, command):
    web.has_etags = False
    for values, norm in (([3, 4], "5.0"), ([6, 8], "10.0")):
        write(tmp_path / "step_1.safetensors", {"w": values})
        assert norm in cli(*command, f"{web.url}/step_1.safetensors", "--format", "json").out


def test_a_checkpoint_on_a_server_with_no_etag_is_read_anew(cli, tmp_path, web):
    web.has_etags = False
    table(tmp_path / "log.csv", loss=SOUND)
    for factor, is_safe in ((1.0, True), (NAN, False)):
        torch.save({"model": {"fc.weight": torch.randn(4, 4) * factor}}, tmp_path / "step_40.pt")
        assert cli("diagnose", web.url, "--format", "json").json["checkpoints"][0]["safe"] is is_safe


def test_a_server_with_no_ranges(cli, tmp_path, web):
    write(tmp_path / "a.safetensors", LARGE)
    web.has_ranges = False
    assert "range requests" in cli.error("norm", f"{web.url}/a.safetensors")


@pytest.mark.parametrize(
    "form", ["http://me:SECRET@{}/step_1.safetensors", "http://{}/step_1.safetensors?token=SECRET"]
)
def test_credentials_are_used_and_never_shown(cli, tmp_path, web, private_cache, form):
    write(tmp_path / "step_1.safetensors", {"w": [3, 4]})
    login = f"Basic {base64.b64encode(b'me:SECRET').decode()}"
    web.admits = lambda request: request.path.endswith("=SECRET") or request.headers["Authorization"] == login
    url = form.format(web.url.removeprefix("http://"))
    outcomes = [cli("timeline", url, "--format", "json"), cli("norm", url, "--bad", url)]
    web.admits = lambda _: False
    outcomes += [cli("timeline", url), cli("diagnose", f"--log={url}", "--debug")]
    assert [outcome.code for outcome in outcomes] == [0, 2, 2, 2]
    assert "access was refused" in outcomes[2].err
    cached = files_in(private_cache)
    assert cached
    assert "SECRET" not in f"{outcomes}{cached}"


def test_a_query_belongs_only_to_the_url_that_has_it(cli, tmp_path, web):
    write(tmp_path / "a.safetensors", {"w": [3, 4]})
    web.admits = lambda request: "?" in request.path
    assert "refused" in cli.error("diff", f"{web.url}/a.safetensors?TOKEN", f"{web.url}/a.safetensors")


def test_a_secret_with_a_slash_is_never_shown(cli, s3):
    assert "CRET" not in str(cli("norm", "S3://KEY:SE/CRET@other-bucket/a.safetensors", "--debug"))


def test_an_older_version_is_never_taken_for_the_newest(cli, tmp_path, s3):
    s3.mkdir("versioned")
    s3.make_bucket_versioned("versioned")
    versions = [
        s3.call_s3(
            "put_object", Bucket="versioned", Key="a", Body=write(tmp_path / "a", {"w": [at]}).read_bytes()
        )
        for at in (1, 2)
    ]
    assert "signed https://" in cli.error("norm", f"s3://versioned/a?versionId={versions[0]['VersionId']}")
    assert cli.total("s3://versioned/a") == 2


def test_info_fetches_only_the_header_from_the_hub(tmp_path, tmp_path_factory):
    write(tmp_path / "model.safetensors", LARGE)
    with web_server(tmp_path, HubHandler) as hub:
        home = str(tmp_path_factory.mktemp("hub"))
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": home,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        done = run_process("info", "hf://lab/model/model.safetensors", env=env)
    assert (done.returncode, done.stderr) == (0, b"")
    assert 0 < hub.sent < 1000


@pytest.mark.skipif(not find_spec("gcsfs"), reason="gcsfs is not installed")
@pytest.mark.parametrize("refusal", [401, 403])
def test_a_refusal_by_google_is_not_tried_again(web, refusal):
    requests = []
    web.refusal, web.admits = refusal, lambda request: requests.append(request.path)
    env = os.environ | {
        "STORAGE_EMULATOR_HOST": web.url,
        "FSSPEC_GS": '{"token": "anon"}',  # so that it looks for no credentials
        "FSSPEC_GCS": '{"token": "anon"}',
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # which has a client of its own
        "NO_GCE_CHECK": "true",
    }
    done = run_process("norm", "gs://bucket/a.safetensors", env=env)
    assert (done.returncode, b"check the store's credentials" in done.stderr) == (2, True), done.stderr
    assert 0 < len(requests) == len(set(requests))


def test_nothing_is_written_to_a_url(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path, url = write(tmp_path / "a.safetensors", {"w": [3, 4]}), "memory://bucket/out"
    for command in (
        ["clip", "--max-norm", 1],
        ["combine", "--mean", "--force"],
        ["norm"],
        ["diagnose"],
        ["convert"],
    ):
        assert "is a URL" in cli.error(*command, path, "-o", url)
    fsspec.filesystem("memory").pipe(url, path.read_bytes())
    assert "cannot be changed in place" in cli.error("clip", url, "--max-norm", 1, "--in-place")
    with pytest.raises(gradtool.GradtoolError, match="is a URL"):
        gradtool.Recorder(torch.nn.Linear(1, 1), url)
    assert os.listdir(tmp_path) == ["a.safetensors"]


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    assert 'pip install ".[remote]"' in cli.error("norm", "gs://bucket/a.safetensors")
    assert "not a protocol" in cli.error("norm", "nonsense://bucket/a.safetensors")


def test_a_checkpoint_that_cannot_be_fetched_is_not_called_damaged(cli, tmp_path, web):
    plain_loop(tmp_path, 45)
    web.admits = lambda request: "ckpt_40" not in request.path
    assert "access was refused" in cli.error("diagnose", web.url)
