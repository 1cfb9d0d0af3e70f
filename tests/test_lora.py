"""LoRA on a miniature that mlx-lm loads from a folder, against mlx-lm's own trainer and loader."""

import argparse
import gc
import importlib
import json
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import mlx_lm
import nbformat
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx.utils import tree_flatten
from mlx_lm.tuner import trainer as theirs

import workbench as wb
from benchmarks import lora as benchmark
from workbench.recipes import lora

ROWS = lora.placement_requests()
TEXT = st.lists(st.sampled_from('a \u2028\x85\r\n"\\é😀')).map("".join)


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    mx.random.seed(0)
    return lora.write_miniature(tmp_path_factory.mktemp("miniature"))


@pytest.fixture(scope="module")
def tokenizer(miniature):
    return mlx_lm.load(miniature)[1]


@pytest.fixture(scope="module")
def examples(tokenizer):
    return lora.tokenize(ROWS, tokenizer)


@pytest.fixture(autouse=True)
def restores_the_block_class(monkeypatch):
    """mlx-lm's gradient checkpointing replaces the block's `__call__` for the whole process."""
    block = mlx_lm.models.llama.TransformerBlock
    monkeypatch.setattr(block, "__call__", block.__call__)


def adapted(folder, *, quantised=False, layers=1):
    model, _ = mlx_lm.load(folder)
    if quantised:
        nn.quantize(model, bits=4)
    mx.random.seed(0)
    np.random.seed(0)
    return model, lora.add_adapters(model, layers)


def trainer_of(model, **options):
    options = {"runs_dir": None, "cpu_kernels": "stock"} | options
    return wb.Trainer(model, optim.Adam(1e-3), objective=lora.objective, **options)


def adapters(model):
    return np.concatenate([np.ravel(a) for _, a in tree_flatten(model.trainable_parameters())])


def train_with_mlx_lm(model, examples, folder, steps, **options):
    losses, callback = [], theirs.TrainingCallback()
    callback.on_train_loss_report = lambda report: losses.append(report["train_loss"])
    args = theirs.TrainingArgs(
        iters=steps,
        steps_per_report=1,
        max_seq_length=max(len(tokens) for tokens, _ in examples),
        adapter_file=folder / "theirs.safetensors",
        **options,
    )
    theirs.train(model, optim.Adam(1e-3), examples, args=args, training_callback=callback)
    return losses


@pytest.mark.parametrize("variant", ["plain", "quantised", "checkpointed"])
def test_trains_as_mlx_lm_does(variant, miniature, examples, tmp_path):
    model, _ = adapted(miniature, quantised=variant == "quantised")
    expected = train_with_mlx_lm(
        model, examples, tmp_path, steps=4, grad_checkpoint=variant == "checkpointed"
    )
    # Where mlx-lm has turned checkpointing on, it is on for this model too.
    ours, _ = adapted(miniature, quantised=variant == "quantised")
    trainer = trainer_of(ours)
    run = trainer.fit(lora.batches(examples, 4), steps=4, verbose=False)

    np.testing.assert_allclose(run.steps["loss"], expected, rtol=1e-5)
    np.testing.assert_allclose(adapters(ours), adapters(model), atol=1e-6)
    assert not trainer.fallbacks and not run.findings


def test_one_long_batch_in_the_middle_does_not_end_the_run(miniature, tokenizer):
    def batch(*counts):
        texts = [{"text": "Move the head" + " to the CPU" * count} for count in counts]
        return next(lora.batches(lora.tokenize(texts, tokenizer), 4)())

    def train(**options):
        model, _ = adapted(miniature, layers=2)
        model.set_dtype(mx.float32)
        return model, wb.Trainer(
            model, optim.SGD(0.1), objective=lora.objective, runs_dir=None, **options
        )

    short, long = batch(0, 1, 2, 1), batch(3, 9, 30, 20)
    (expected, free), batches = train(), [short, short, long, short]
    model, tight = train(memory_limit=wb.estimate_memory(free, [long]).peak // 2)
    for trainer in (free, tight):
        trainer.fit(batches, verbose=False)
    assert [(row.op, row.first_step, row.count) for row in tight.fallbacks] == [("split", 3, 1)]
    np.testing.assert_allclose(adapters(model), adapters(expected), atol=1e-6)


def test_accumulated_batches_give_the_gradient_of_one_large_batch(miniature, tokenizer):
    texts = [{"text": "Move the head" + " to the CPU" * count} for count in (0, 1, 9, 30)]
    examples, weights = lora.tokenize(texts, tokenizer), []
    for batch_size in (4, 1):
        model, _ = adapted(miniature)
        model.set_dtype(mx.float32)
        options = {"objective": lora.objective, "accumulate": 4 // batch_size, "runs_dir": None}
        trainer = wb.Trainer(model, optim.SGD(1.0), **options)
        trainer.fit(lora.batches(examples, batch_size), verbose=False)
        weights.append(adapters(model))
    np.testing.assert_allclose(*weights, atol=1e-5)
    assert np.abs(weights[0] - adapters(adapted(miniature)[0])).max() > 1e-2
    loss = lora.objective(model, *next(lora.batches(examples, 4)()))
    assert isinstance(loss, mx.array) and loss.shape == ()


def test_checkpointing_lowers_the_peak(miniature):
    batch = (mx.ones((4, 129), mx.int32), mx.array([[0, 128]] * 4))
    peaks = []
    for checkpointed in (False, True):
        model, _ = adapted(miniature, layers=2)
        if checkpointed:
            theirs.grad_checkpoint(model.layers[0])
        gc.collect()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        trainer_of(model, compile=False).fit([batch], verbose=False)
        peaks.append(mx.get_peak_memory() - before)
    assert peaks[1] < 0.9 * peaks[0]


def test_a_run_learns_is_small_and_loads_into_mlx_lm(tmp_path):
    mx.random.seed(0)
    folder = lora.write_miniature(tmp_path / "base", width=256, blocks=4)
    examples = lora.tokenize(ROWS[:2], mlx_lm.load(folder)[1])
    model, config = adapted(folder)
    trainer = trainer_of(model, runs_dir=tmp_path / "runs", cpu_kernels="auto")
    batches = lora.batches(examples, 2)
    # Past the step at which layers that do not learn are reported.
    run = trainer.fit(batches, steps=22, verbose=False)
    assert run.steps["loss"][-1] < run.steps["loss"][0] / 2
    assert not trainer.fallbacks and not run.findings

    # Each checkpoint has the adapters and Adam's two moments, and none has the frozen weights.
    stored = sum(file.stat().st_size for file in run.path.rglob("*") if file.is_file())
    assert stored < 8 * adapters(model).nbytes < Path(folder, "model.safetensors").stat().st_size

    reloaded, _ = mlx_lm.load(folder, adapter_path=lora.save_adapter(model, config, tmp_path / "a"))
    tokens, _ = next(batches())
    assert mx.array_equal(reloaded(tokens), model(tokens))
    assert not mx.array_equal(mlx_lm.load(folder)[0](tokens), model(tokens))

    fresh, _ = adapted(folder)
    trainer_of(fresh).load(run.path)
    np.testing.assert_array_equal(adapters(fresh), adapters(model))


def test_batches_of_many_lengths_have_few_shapes_to_compile(miniature, tokenizer, tmp_path):
    texts = [{"text": "Move the head" + " to the CPU" * count} for count in range(20)]
    examples = lora.tokenize(texts, tokenizer)
    shapes = {tokens.shape for tokens, _ in lora.batches(examples, 1)()}
    assert len({len(tokens) for tokens, _ in examples}) == 20 and 2 <= len(shapes) <= 3
    expected = train_with_mlx_lm(adapted(miniature)[0], examples, tmp_path, 20, batch_size=1)

    options = {"objective": lora.objective, "cpu_kernels": "stock", "runs_dir": None}
    trainer = wb.Trainer(adapted(miniature)[0], optim.Adam(1e-3), **options)
    run = trainer.fit(lora.batches(examples, 1), verbose=False)
    assert trainer._tasks.executor.compiler.programs_made == len(shapes)
    np.testing.assert_allclose(run.steps["loss"], expected, rtol=1e-5)
    assert not trainer.fallbacks and not run.findings


@pytest.mark.parametrize("variant", ["plain", "quantised", "checkpointed"])
def test_placement_and_the_check(variant, miniature, examples, gpu):
    model, _ = adapted(miniature, quantised=variant == "quantised")
    if variant == "checkpointed":
        theirs.grad_checkpoint(model.layers[0])
    batch = next(lora.batches(examples, 1)())
    trainer = trainer_of(model, gpu=gpu, compile=False)
    trainer.place("model.layers.*.mlp", "cpu")
    ops = trainer.plan(*batch).ops
    assert {(".mlp" in op.layer, op.device) for op in ops} == {(True, "cpu"), (False, "gpu")}
    trainer.fit([batch], verbose=False)
    assert wb.check(trainer).ok and not trainer.fallbacks


def test_the_check_finds_a_wrong_gradient(miniature, examples):
    gpu = wb.SimulatedGPU(skew_gradient={"fast.rope": 2.0})
    trainer = trainer_of(adapted(miniature)[0], gpu=gpu, compile=False)
    first = wb.check(trainer, *next(lora.batches(examples, 1)())).first
    assert (first.layer, first.phase) == ("model.layers.1.self_attn.rope", "backward")


def test_the_profile_has_no_backward_pass_below_the_adapters(miniature, examples):
    trainer = trainer_of(adapted(miniature)[0], compile=False)
    rows = {
        row.layer: row for row in wb.profile(trainer, *next(lora.batches(examples, 1)())).layers
    }
    frozen, with_adapter = (rows[f"model.layers.{i}.mlp.up_proj"] for i in (0, 1))
    assert frozen.forward_ms > 0 and frozen.backward_ms == 0 and with_adapter.backward_ms > 0


def test_the_notebooks_callback_feeds_a_run_from_mlx_lms_trainer(miniature, examples, tmp_path):
    notebook = nbformat.read(Path(__file__).parents[1] / "notebooks" / "lora.ipynb", as_version=4)
    names = {}
    exec(notebook.cells[-1].source.partition("\nfresh")[0], names)
    expected = train_with_mlx_lm(adapted(miniature)[0], examples, tmp_path, steps=3)

    model, _ = adapted(miniature)
    longest = max(len(tokens) for tokens, _ in examples)
    args = theirs.TrainingArgs(
        iters=3, steps_per_report=1, max_seq_length=longest, adapter_file=tmp_path / "a.safetensors"
    )
    gpu = wb.SimulatedGPU(refuse={"fast.rope": "build"})
    with wb.watch(model, gpu=gpu, cpu_kernels="stock", runs_dir=tmp_path) as names["session"]:
        callback = names["ToDashboard"]()
        theirs.train(
            model, optim.Adam(1e-3), examples, examples[:4], args, training_callback=callback
        )

    run = wb.load_run(names["session"].run.path)
    np.testing.assert_allclose(run.steps["loss"], expected, rtol=0.02)
    assert np.isfinite(run.history["val_loss"]).sum() == 2
    assert {row.op for row in run.fallbacks} == {"fast.rope"} and not run.findings


@pytest.mark.parametrize("system", ["mlx-lm", "stock"])
def test_the_benchmark_trains_the_same_thing_in_each_trainer(system, miniature, tmp_path):
    class Parent(list):
        send, recv = list.append, list.copy

    options = argparse.Namespace(
        model=miniature, dtype=None, bits=None, layers=1, batch_size=1, tokens=8, steps=1
    )
    benchmark.train(system, options, str(tmp_path), parent := Parent())
    model, tokenizer = mlx_lm.load(miniature)
    tokens = mx.array([tokenizer.encode(" ".join(ROWS[0].values()))[:9]])
    expected = nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]).astype(mx.float32)
    _, first, _second = parent
    assert first.loss == pytest.approx(expected.mean().item(), rel=0.01)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    rows=st.lists(
        st.fixed_dictionaries({"prompt": TEXT, "completion": TEXT}),
        min_size=1,
        max_size=3,
    ),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32-be"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n \n"]),
)
def test_reads_rows_however_they_were_saved(rows, encoding, newline, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "rows.jsonl"
    lines = (json.dumps(row, ensure_ascii=False) + newline for row in rows)
    path.write_bytes("".join(lines).encode(encoding))
    assert lora.read_rows(path) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b"\n", "is empty"),
        (b"PK\3\4\0\0", "not a text file.*UTF-8"),
        (b'{"text": "a"}\n\nprompt,completion', "Line 3 .* not JSON"),
        (b'{"question": "a", "answer": "b"}', "Line 1 .*question.*prompt"),
        (b'{"prompt": "1 + 1", "completion": 2, "text": "a"}', "Each text is a string"),
        (b'{"messages": ["a", "b"]}', "role"),
        (b'{"text": ""}', "Line 1"),
    ],
)
def test_a_bad_file_is_explained(content, message, tmp_path):
    if content is not None:
        (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(wb.DataError, match=message):
        lora.read_rows(tmp_path / "rows.jsonl")


def test_says_what_it_read_and_what_is_not_learned(tmp_path, tokenizer, capsys):
    rows = [{"text": "café", "id": 1}, {"text": "Move the head " * 9}, ROWS[0]]
    (tmp_path / "rows.json").write_bytes(json.dumps(rows, ensure_ascii=False).encode("cp1252"))
    assert lora.read_rows(tmp_path / "rows.json") == rows
    lora.batches(lora.tokenize(rows[:2] + rows[:1], tokenizer, max_length=12), 2)
    said = capsys.readouterr().out
    for words in (
        '2 with "text", 1 with "completion"',
        "read as windows-1252",
        "'id' in 1 example",
        "1 example at max_length=12: 2",
        "the longest 1 example",
    ):
        assert words in said


def test_only_the_answer_is_learned(tokenizer):
    turns = [{"role": "user", "content": "Run it."}, {"role": "assistant", "content": "Done."}]
    rows = [{"prompt": "Run it.", "completion": "Done."}, {"messages": turns}, {"text": "Done."}]
    learned = [tokenizer.decode(tokens[start:]) for tokens, start in lora.tokenize(rows, tokenizer)]
    assert learned == ["Done.<end>"] * 3


def test_a_prompt_that_is_no_prefix_of_the_chat_leaves_the_whole_answer(miniature):
    tokenizer = mlx_lm.load(miniature)[1]
    row = {"prompt": "Move the head", "completion": "to the CPU"}
    expected = lora.tokenize([row], tokenizer)
    opener = "{% if add_generation_prompt %} Move the head{% endif %}"
    tokenizer.chat_template = tokenizer.chat_template + opener
    assert lora.tokenize([row], tokenizer) == expected


def test_bad_settings_are_explained(miniature, tokenizer, examples):
    with pytest.raises(wb.DataError, match="leaves no answer"):
        lora.tokenize(ROWS, tokenizer, max_length=3)
    with pytest.raises(wb.DataError, match="number of examples, 64"):
        lora.batches(examples, 65)
    with pytest.raises(wb.WorkbenchError, match="2 blocks"):
        adapted(miniature, layers=0)  # mlx-lm would adapt every block.
    with pytest.raises(wb.WorkbenchError, match="already has adapters"):
        lora.add_adapters(adapted(miniature)[0], 1)


def test_says_how_to_get_mlx_lm(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    monkeypatch.delitem(sys.modules, lora.__name__)
    with pytest.raises(wb.WorkbenchError, match="pip install mlx-lm"):
        importlib.import_module(lora.__name__)


def test_logged_answers_leave_training_as_it_was(miniature, tokenizer, examples):
    def trained(logs):
        model, _ = mlx_lm.load(miniature)
        mx.random.seed(0)
        np.random.seed(0)
        lora.add_adapters(model, 1, dropout=0.5)
        model.train()
        trainer = trainer_of(model, seed=0, compile=False)
        answers = lora.log_answers(trainer, tokenizer, examples[:1], every=2, max_tokens=3)
        trainer.fit(lora.batches(examples, 2), steps=3, callbacks=[answers] * logs, verbose=False)
        return trainer

    trainer = trained(logs=True)
    np.testing.assert_array_equal(adapters(trainer.model), adapters(trained(logs=False).model))
    tokens, length = examples[0]
    answer = mlx_lm.generate(trainer.model.eval(), tokenizer, tokens[:length], max_tokens=3)
    assert [row.step for row in trainer.run.media] == [2, 3]
    assert trainer.run.media[-1].value == f"{ROWS[0]['prompt']}<end>\n→ {answer}"
