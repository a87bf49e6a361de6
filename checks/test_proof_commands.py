"""audit, parity, selftest and perplexity, as a user calls them."""

import json

import pytest
from reference import CPU_ONLY, make_twin
from tools import REDLITE, attempt, redlite_json, run


def test_audit_of_the_80b(tmp_path):
    hollow_80b = make_twin(tmp_path / "80b.gguf", "--part", "hollow")
    audit = redlite_json("audit", hollow_80b, "--tensors")
    assert (audit["layers"], len(audit["recurrent_layers"]), len(audit["tensors"])) == (48, 36, 843)
    assert audit["attention_layers"] == list(range(3, 48, 4))
    assert (audit["routed_expert_bytes"], round(audit["shared_expert_bytes"] / 2**20)) == (18_157_142_016, 78)
    assert [(g["types"][0], len(g["layers"])) for g in audit["shared_experts"]] == [("Q6_K", 24), ("IQ2_XXS", 24)]
    assert "IQ2_XS        909,312 bytes each; layers 0-5, 43-47" in run(REDLITE, "audit", hollow_80b)


def test_audit_gives_the_offsets_that_the_gguf_package_does(twin):
    from gguf import GGUFReader

    model = twin("--mix", "every")
    ours = [
        (t["type"], t["shape"], t["bytes"], t["offset"]) for t in redlite_json("audit", model, "--tensors")["tensors"]
    ]
    assert ours == [(t.tensor_type.name, t.shape.tolist(), t.n_bytes, t.data_offset) for t in GGUFReader(model).tensors]


def test_audit_lists_a_broken_structure_in_full(twin, tmp_path):
    broken = tmp_path / "broken.gguf"
    data = (
        twin().read_bytes().replace(b"blk.1.attn_norm", b"blk.1.attn_xxxx").replace(b"blk.2.ssm_out", b"blk.3.ssm_out")
    )
    broken.write_bytes(data)
    done = attempt(REDLITE, "audit", broken, "--json")
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    problems = json.loads(done.stdout)["problems"]
    expected = ["blk.1.attn_norm.weight is missing", "blk.2.ssm_out.weight is missing", "layer 3 mixes"]
    assert all(part in problem for part, problem in zip(expected, problems, strict=True))
    assert attempt(REDLITE, "audit", broken).stdout.count("problem: ") == 3


@pytest.mark.parametrize("stage", ["matrix", "router", "routed", "shared", "ffn", "mixer", "block", "stack"])
@pytest.mark.parametrize("tokens", [1, 40])
def test_parity_passes(twin, backend, stage, tokens):
    options = [twin("--mix", "every"), "--stage", stage, "--top-k", 10, "--tokens", tokens, *backend]
    exact, fast = redlite_json("parity", *options), redlite_json("parity", *options, "--fast")
    assert exact["pass"] and fast["pass"]
    assert 0 < exact["max_rel"] < (2.4e-4 if stage == "stack" else 1e-5)


def test_parity_shows_the_shared_branch(twin, backend):
    table = run(REDLITE, "parity", twin(), "--stage", "shared", "--layer", 1, *backend)
    assert table.count("  row ") == 8
    assert ["file", "reads", "0"] in [line.split() for line in table.splitlines()]


@pytest.mark.parametrize("family", ["qwen3", "qwen35"])
def test_a_dense_model_is_audited_and_compared(twin, backend, family):
    model = twin("--family", family)
    audit = redlite_json("audit", model)
    assert (audit["experts"], audit["routed_experts"]) == (0, []) and audit["dense_ffn_bytes"] > 0
    assert "experts         none" in run(REDLITE, "audit", model)
    for stage in ["ffn", "stack"]:
        assert redlite_json("parity", model, "--stage", stage, "--tokens", 40, *backend)["pass"]
    for option in [("--stage", "router"), ("--stage", "routed"), ("--stage", "shared"), ("--top-k", 2)]:
        done = attempt(REDLITE, "parity", model, *option)
        assert done.returncode == 1 and "this model is dense" in done.stderr


def test_selftest(backend):
    result = redlite_json("selftest", *backend)
    others = [check["name"].split()[-1] for check in result["checks"] if check["status"] != "pass"]
    assert result["pass"] and others == ([] if "cpu" in backend else CPU_ONLY)


def test_perplexity_is_the_same_however_the_text_was_saved(twin, backend, tmp_path):
    text, path, results = "A line of text, with é and 漢.\n" * 12, tmp_path / "a text.txt", []
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]:
        path.write_text(text, encoding, newline=newline)
        results.append(redlite_json("perplexity", twin(), path, "--context", 32, *backend))
    assert results[0] == results[1] == results[2]

    for data, cause in [(text.encode("gbk"), "UTF-8"), (b"short", "less than one window")]:
        (tmp_path / "bad.txt").write_bytes(data)
        done = attempt(REDLITE, "perplexity", twin(), tmp_path / "bad.txt")
        assert done.returncode == 1 and "bad.txt" in done.stderr and cause in done.stderr
