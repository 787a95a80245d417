"""Models on the hub, against a small stand-in for it on this machine."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers

TORCH = ("--backend", "torch", "--dtype", "float32")
COMMITS = {"main": "a" * 40, "v1": "b" * 40}


@pytest.fixture
def hub(tmp_path):
    """Serves ``tmp_path/NAME/REVISION`` as ``team/NAME``. Gives the variables that lead there."""
    by_commit = {commit: name for name, commit in COMMITS.items()}

    class Hub(BaseHTTPRequestHandler):
        def log_message(self, *_):
            server.asked.append(f"{self.command} {self.path}")

        def answer(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            steps = server.seconds * 2 if self.path.endswith(".safetensors") else 0
            size = len(body) // max(steps, 1) + 1
            for start in range(0, len(body) * (self.command == "GET"), size):
                self.wfile.write(body[start : start + size])
                time.sleep(0.5 * bool(steps))

        def do_GET(self):
            parts = self.path.partition("?")[0].strip("/").split("/")
            if parts[0] == "api":
                name, revision = parts[3], by_commit.get(parts[-1], parts[-1] if parts[-1] in COMMITS else "main")
                folder = tmp_path / name / revision
                files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
                info = {
                    "id": f"team/{name}",
                    "sha": COMMITS[revision],
                    "siblings": [{"rfilename": one} for one in files],
                }
                tree = [
                    {"type": "file", "path": one, "size": (folder / one).stat().st_size, "oid": "0"} for one in files
                ]
                return self.answer(
                    200,
                    json.dumps(
                        (tree if parts[-1] in (*COMMITS, *by_commit) else []) if "tree" in parts else info
                    ).encode(),
                )
            name, revision, file = parts[1], by_commit.get(parts[3], parts[3]), "/".join(parts[4:])
            if name == "gated":
                return self.answer(401, X_Error_Code="GatedRepo")
            if revision not in COMMITS:
                return self.answer(404, X_Error_Code="RevisionNotFound")
            if not (path := tmp_path / name / revision / file).is_file():
                return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMITS[revision])
            body = path.read_bytes()
            return self.answer(200, body, X_Repo_Commit=COMMITS[revision], ETag=hashlib.sha256(body).hexdigest())

        do_HEAD = do_POST = do_GET

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked, server.seconds = [], 0
    server.variables = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_ETAG_TIMEOUT": "10",
        "NO_PROXY": "127.0.0.1",
    }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def bert(width, vocabulary=10):
    return transformers.BertModel(
        transformers.BertConfig(
            vocab_size=vocabulary, hidden_size=width, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
        )
    )


def test_a_revision_and_its_commit(doctor, hub, tmp_path):
    import doctor as library

    for revision, width in (("main", 4), ("v1", 6)):
        bert(width).save_pretrained(tmp_path / "bert" / revision)
    flags = "-o", tmp_path / "out", "--backend", "onnxruntime", "--dtype", "float32"
    assert doctor("optimize", "team/bert@v1", *flags, env=hub.variables).code == 0
    assert json.loads((tmp_path / "out" / "manifest.json").read_text())["commit"] == COMMITS["v1"]
    outputs = library.load(tmp_path / "out")(input_ids=[[1]], attention_mask=[[1]], token_type_ids=[[0]])
    assert outputs["pooler_output"].shape == (1, 6)
    for name, cause in (("team/bert@v9", "no branch, tag or commit 'v9'"), ("team/gated", "Accept its terms")):
        done = doctor("check", name, *TORCH, env=hub.variables)
        assert done.code == 2
        assert cause in done.err


def test_a_slow_download_shows_progress_and_outlasts_the_time_out(doctor, hub, tmp_path):
    bert(64, vocabulary=500_000).save_pretrained(tmp_path / "bert" / "main")
    hub.seconds = 40
    done = doctor("check", "team/bert", *TORCH, "--timeout", "30", env=hub.variables)
    assert done.code == 0, done.err
    assert done.err.count("downloading team/bert: ") > 2


def test_nothing_is_started_on_the_hub(doctor, hub, tmp_path):
    (model := bert(4)).config.save_pretrained(tmp_path / "bert" / "main")
    torch.save(model.state_dict(), tmp_path / "bert" / "main" / "pytorch_model.bin")
    done = doctor("check", "team/bert", *TORCH, env=hub.variables)
    assert (done.code, "--trust" in done.err) == (2, True)
    assert doctor("check", "team/bert", "--trust", *TORCH, env=hub.variables).code == 0
    assert not [line for line in hub.asked if "discussions" in line or "commits" in line or line.startswith("POST")]


def test_a_cached_pipeline_works_offline(doctor, small_pipeline, tmp_path):
    repository = tmp_path / "cache" / "models--team--pipe"
    small_pipeline(repository / "snapshots" / COMMITS["main"])
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMITS["main"])
    variables = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    done = doctor("check", "team/pipe", "--component", "vae", *TORCH, env=variables)
    assert done.code == 0, done.err
