"""`harken check FILE` on a user's own tensors."""

import shlex
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16, float8_e4m3fn
from safetensors.numpy import save_file

import harken

FILE = "my tensors.safetensors"


def qkv(q_rows=(20,), k_rows=(20,), dtype=bfloat16, prefix=""):
    rng = np.random.default_rng(0)
    shapes = {"q": (*q_rows, 4, 64), "k": (*k_rows, 2, 64), "v": (*k_rows, 2, 64)}
    return {prefix + name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


def offsets(**lists):
    return {name: np.array(values) for name, values in lists.items()}


@pytest.mark.parametrize(
    ("tensors", "reading"),
    [
        (qkv((2, 5), (2, 9), np.float16), "B = 2, total_q = 10, total_k = 18, Hq = 4, Hkv = 2, D = 64"),
        (qkv(k_rows=(31,), dtype=np.float32), "B = 1, total_q = 20, total_k = 31"),
        (qkv() | offsets(cu_seqlens=[0, 3, 3, 20]), "B = 3, total_q = 20"),
        (qkv() | offsets(cu_seqlens_q=[0, 3, 20]), "B = 2, total_q = 20"),
        (qkv(k_rows=(40,)) | offsets(cu_seqlens_q=[0, 1, 18], cu_seqlens_k=[0, 30, 35]), "total_q = 18, total_k = 35"),
        (qkv() | offsets(positions=[1]), "Not read: positions"),
        (qkv() | offsets(value=[1]), "Not read: value"),
        (qkv() | offsets(**{f"w{i}": [1] for i in range(10)}), "w6, w7 and 2 more\n"),
        (qkv() | {"past.key": qkv()["k"], "past.value": qkv()["v"]}, "Not read: past.key, past.value"),
        (qkv() | offsets(cu_seq_lens_q=[0, 3, 20], CU_SEQ_LENS_K=[0, 5, 19]), "B = 2, total_q = 20, total_k = 19"),
        (qkv() | offsets(cu_seqlens_q=[0, 3, 20], cu_seqlens_kv=[0, 5, 19]), "B = 2, total_q = 20, total_k = 19"),
        (qkv(prefix="a.b.") | offsets(**{"a.cu_seqlens": [0, 3, 20]}), "B = 2"),
        (qkv(prefix="a.") | offsets(cu_seqlens_q=[0, 9], **{"a.cu_seqlens": [0, 3, 20]}), "B = 2, total_q = 20"),
        (qkv(prefix="a.") | offsets(cu_seqlens_q=[0, 9], **{"a.cu_seqlens_k": [0, 7]}), "total_q = 9, total_k = 7"),
    ],
)
def test_files_that_pass(harken_command, tensors, reading):
    save_file(tensors, FILE)
    run = harken_command("check", FILE, "--causal", "--layout=bshd")
    assert run.status == 0
    assert reading in run.out
    assert " packed " in run.out
    assert " paged " in run.out


def test_every_layer_runs_with_the_options_and_a_miss_names_its_layer(harken_command, monkeypatch):
    save_file(qkv(prefix="layer2.") | qkv(dtype=np.float16, prefix="layer10.") | offsets(cu_seqlens=[0, 7, 20]), FILE)
    packed, calls = harken.flash_attn_varlen_func, []

    def without_softcap_in_float16(*args, **kwargs):
        calls.append(kwargs)
        return packed(*args, **kwargs | ({"softcap": 0.0} if not args and kwargs["q"].dtype == np.float16 else {}))

    without_softcap_in_float16.__module__ = packed.__module__
    monkeypatch.setattr(harken, "flash_attn_varlen_func", without_softcap_in_float16)
    options = ["--provider=reference", "--causal", "--window=5,0", "--scale=-0.3", "--softcap=2", "--page-size=3"]
    run = harken_command("check", FILE, *options)
    assert run.status == 1
    assert "2 of 4 calls missed" in run.out
    last = calls[-1]
    assert (last["causal"], last["window_size"], last["softmax_scale"], last["k"].shape[1]) == (True, (5, 0), -0.3, 3)
    *_, miss, line, _ = run.out.splitlines()
    assert "layer10" in miss
    assert miss in harken_command(*shlex.split(line)[1:]).out


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"hidden": np.zeros(3)}, "no tensors named q, k and v"),
        ({"a.q": qkv()["q"], "a.k": qkv()["k"]}, "a: there is no tensor named v"),
        ({"Query": qkv()["q"], "xq": qkv()["q"]}, "could both be q"),
        (qkv() | {"q": np.zeros((20, 4, 64), float8_e4m3fn)}, "q cannot be read"),
        (qkv((), ()), "q has shape [4, 64]"),
        (qkv((1, 20), (20,)), "k has shape [20, 2, 64]"),
        (qkv((2, 5), (3, 5)), "k has batch size 3"),
        (qkv() | {"v": qkv(k_rows=(19,))["v"]}, "v has shape [19, 2, 64]"),
        (qkv() | {"q": np.zeros((20, 3, 64), bfloat16)}, "q has 3 heads"),
        (qkv() | {"k": qkv(dtype=np.float16)["k"]}, "k has dtype float16"),
        (qkv(dtype=np.float64), "has dtype float64"),
        (qkv() | {"v": np.full((20, 2, 64), np.inf, bfloat16)}, "v has NaN or infinity"),
        (qkv((0,)), "q is empty"),
        (qkv((0, 5), (0, 5)), "q is empty"),
        (qkv() | offsets(**{"meta.cu_seqlens": [0, 3, 20]}), "meta.cu_seqlens looks like the sequences' lengths"),
        (qkv() | offsets(seq_lens=[3, 17]), "seq_lens looks like the sequences' lengths"),
        (qkv() | offsets(cu_seqlens=[0, 21]), "end within q's 20 rows"),
        (qkv() | offsets(cu_seqlens=[0, 9, 5, 20]), "never decrease"),
        (qkv() | offsets(cu_seqlens=[5, 15]), "must start at 0"),
        (qkv() | offsets(cu_seqlens=20), "cu_seqlens has shape []"),
        (qkv() | offsets(cu_seqlens=[0.0, 20.0]), "cu_seqlens has dtype float64"),
        (qkv(k_rows=(30,)) | offsets(cu_seqlens_q=[0, 5, 20]), "cu_seqlens_k"),
        (qkv((1, 20), (1, 20)) | offsets(cu_seqlens=[0, 20]), "with cu_seqlens"),
    ],
)
def test_wrong_tensors_get_one_line(harken_command, tensors, cause):
    save_file(tensors, FILE)
    run = harken_command("check", FILE, "--layout=bshd")
    assert run.is_refusal(cause), run.err
    assert FILE in run.err


def heads_first(tensors):
    return {name: tensor.swapaxes(-2, -3).copy() for name, tensor in tensors.items()}


@pytest.mark.parametrize("rows", [(2, 20), (20,)], ids=["dense", "packed"])
def test_a_layout_that_could_be_either_must_be_named(harken_command, rows):
    save_file(qkv(rows, rows), FILE)
    assert harken_command("check", FILE).is_refusal("may have 4 heads or 20; say which with --layout")
    want = harken_command("check", FILE, "--layout=bshd")
    save_file(heads_first(qkv(rows, rows)), FILE)
    assert harken_command("check", FILE).is_refusal("may have 20 heads or 4")
    assert harken_command("check", FILE, "--layout=BHSD") == want
    assert harken_command("check", FILE, "--layout=bsdh").is_refusal("expected bshd or bhsd")


@pytest.mark.parametrize("arrange", [dict, heads_first])
def test_a_long_axis_is_the_tokens(harken_command, arrange):
    save_file(arrange(qkv((1, 257), (1, 3))), FILE)
    assert "total_q = 257, total_k = 3, Hq = 4, Hkv = 2" in harken_command("check", FILE, "--provider=reference").out


def as_pytorch(array):
    """As a model holds it: part of a graph, and not contiguous."""
    tensor = torch.from_numpy(array.astype(np.float32)).to(getattr(torch, array.dtype.name))
    return tensor.mT.contiguous().mT.requires_grad_()


SAVERS = {
    "a.safetensors": save_file,
    "a.npz": lambda tensors, name: np.savez(name, **tensors),
    "a.pt": lambda tensors, name: torch.save({key: as_pytorch(x) for key, x in tensors.items()}, name),
}


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@pytest.mark.parametrize("name", SAVERS)
def test_every_format_and_name_gives_the_same_report(harken_command, name, dtype):
    tensors = qkv(k_rows=(31,), dtype=dtype)
    save_file(tensors, FILE)
    want = harken_command("check", FILE)
    SAVERS[name](dict(zip(("Query", "key_states", "V"), tensors.values(), strict=True)), name)
    assert harken_command("check", name) == want
    assert want.status == 0


def test_a_pytorch_file_may_nest_its_layers(harken_command):
    layer = {name: as_pytorch(x) for name, x in qkv(k_rows=(31,)).items()}
    torch.save({"step": 7, "layers": [layer, layer]}, "a.pt")
    assert harken_command("check", "a.pt", "--case=layers.1").status == 0


@pytest.mark.parametrize("names", [("q", "key", "value"), ("q", "K", "V"), ("Q", "k", "xv")])
def test_names_may_be_mixed_within_a_set_and_between_sets(harken_command, names):
    tensors = qkv(k_rows=(31,))
    save_file(tensors | {f"b.{name}": x for name, x in zip(names, tensors.values(), strict=True)}, FILE)
    run = harken_command("check", FILE, "--provider=reference")
    assert "Not read" not in run.out
    assert "All 4 calls" in run.out


def test_a_pytorch_file_of_a_call_s_keyword_arguments(harken_command):
    tensors = {name: torch.nn.Parameter(as_pytorch(x)) for name, x in qkv().items()}
    torch.save(tensors | {"cu_seqlens": [0, 3, 20], "cu_seqlens_k": None, "causal": True}, "A.CKPT")
    run = harken_command("check", "A.CKPT")
    assert run.status == 0
    assert run.out.startswith("Read as B = 2, total_q = 20, total_k = 20,")
    assert "Not read: causal\n" in run.out


def test_a_compressed_big_endian_npz(harken_command):
    tensors = qkv(k_rows=(31,), dtype=np.float32)
    save_file(tensors, FILE)
    np.savez_compressed("a.npz", **{name: x.astype(">f4", order="F") for name, x in tensors.items()})
    assert harken_command("check", "a.npz") == harken_command("check", FILE)


@pytest.mark.parametrize(
    ("wrap", "name", "cause"),
    [
        (lambda tensors: tuple(tensors.values()), "a.pt", 'it has 0, 1, 2. Save them by name, as in {"q": q'),
        (lambda tensors: tensors["q"], "a.pt", "it has no names"),
        (lambda tensors: defaultdict(list, tensors), "a.pt", "needs collections.defaultdict to load"),
        (lambda tensors: {name: x.to("meta") for name, x in tensors.items()}, "a.pt", "q cannot be read"),
        (dict, "a.dump", "expected a name that ends in .safetensors, .npz, .pt"),
    ],
)
def test_a_pytorch_file_that_cannot_be_used_says_why(harken_command, wrap, name, cause):
    torch.save(wrap({name: as_pytorch(x) for name, x in qkv(dtype=np.float32).items()}), name)
    run = harken_command("check", name)
    assert run.is_refusal(cause), run.err


def test_a_file_that_is_not_what_its_name_says(harken_command):
    save_file(qkv(k_rows=(31,)), "a.bin")
    assert harken_command("check", "a.bin").status == 0
    for name in SAVERS:
        Path(name).write_text("hello")
        assert harken_command("check", name).is_refusal("cut off"), name


def test_no_file_s_objects_are_built(harken_command):
    torch.save({"q": Path("q")}, "a.pt")
    assert harken_command("check", "a.pt").is_refusal("save a plain dict of tensors")
    np.savez("a.npz", q=np.array([Path("q")]))
    assert harken_command("check", "a.npz").is_refusal("allow_pickle")


@pytest.mark.parametrize("length", [0, 5, 40, -30])
@pytest.mark.parametrize("name", SAVERS)
def test_a_file_that_is_cut_off(harken_command, name, length):
    SAVERS[name](qkv(), name)
    Path(name).write_bytes(Path(name).read_bytes()[:length])
    run = harken_command("check", name)
    assert run.is_refusal("cut off"), run.err


def test_a_missing_file_and_a_folder(harken_command):
    assert harken_command("check", FILE).is_refusal("does not exist")
    assert harken_command("check", ".").is_refusal("is not a file")
