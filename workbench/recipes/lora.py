"""LoRA fine-tuning of a language model that mlx-lm has loaded. It needs the `llm` extra.

The adapters, the batches and the loss are mlx-lm's own, so results carry over in both directions.

Example:
    >>> model, tokenizer = mlx_lm.load(lora.MODEL)
    >>> config = lora.add_adapters(model)
    >>> examples = lora.tokenize(lora.read_rows("train.jsonl"), tokenizer)
    >>> trainer = wb.Trainer(model, optim.Adam(1e-4), objective=lora.objective)
    >>> trainer.fit(lora.batches(examples, 4), epochs=2)
    >>> lora.save_adapter(model, config, "adapter")
"""

import functools
import itertools
import json
import operator
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

import workbench as wb
from workbench.recipes.data.summary import Summary, counted, listed
from workbench.recipes.data.text import read_text

try:
    import mlx_lm.models.llama
    from mlx_lm.tuner import datasets, trainer, utils
except ModuleNotFoundError as error:
    if not (error.name or "").startswith("mlx_lm"):
        raise
    raise wb.WorkbenchError(
        "LoRA fine-tuning needs mlx-lm, which is not installed. Run `%pip install mlx-lm` in a "
        "cell, or `!uv pip install mlx-lm` if uv made the environment, and restart the kernel."
    ) from None

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_FILE_BYTES = 2 << 30

PathLike = str | os.PathLike[str]
Row = dict[str, Any]
Example = tuple[list[int], int]  # The tokens, and how many of them are the prompt.

_FORMS = '{"prompt": ..., "completion": ...}, {"messages": [...]} or {"text": ...}'
_KEYS = {
    "completion": ("prompt", "completion", "tools"),
    "messages": ("messages", "tools"),
    "text": ("text",),
}
_REQUESTS = (
    "Move the {} to the {}.",
    "Run the {} on the {}.",
    "Please put the {} on the {}.",
    "I want the {} on the {}.",
)
# Each name occurs once, so that the model learns to copy a name and not to recall one.
_TRAINING_LAYERS = """
    encoder head embedding norm stem router pool attention projection bottleneck generator critic
    actor mixer filter teacher student tower neck bridge sampler scorer memory reader writer
    predictor detector tagger parser ranker planner policy prior trunk branch block stage layer
    convolution dropout activation output input residual expert adapter probe lens frontend
    upsampler denoiser compressor tracker matcher selector controller estimator regressor
    discriminator transformer kernel buffer cell core
"""
_HELD_OUT_LAYERS = "decoder classifier backbone gate vocoder segmenter aligner pyramid"


def placement_requests(*, held_out: bool = False) -> list[Row]:
    """Requests in English, each with the `trainer.place` call that fulfils it.

    The 64 for training come from four templates. The 8 held out name other layers.
    """
    layers = (_HELD_OUT_LAYERS if held_out else _TRAINING_LAYERS).split()
    phrasings = itertools.cycle(itertools.product(_REQUESTS, ("CPU", "GPU")))
    return [
        {
            "prompt": request.format(layer, device),
            "completion": f'trainer.place("{layer}", "{device.lower()}")',
        }
        for layer, (request, device) in zip(layers, phrasings, strict=False)
    ]


def read_rows(path: PathLike) -> list[Row]:
    """Read JSON Lines, or one JSON list, in mlx-lm's forms: completions, chats or plain text."""
    path = Path(path).expanduser()
    summary = Summary(path)
    rows, forms, unused = [], Counter[str](), Counter[str]()
    for where, row in _entries(path, read_text(path, MAX_FILE_BYTES, summary)):
        form = _form_of(row, where)
        rows.append(row)
        forms[form] += 1
        unused.update(key for key in row if key not in _KEYS[form])
    if not rows:
        raise wb.DataError(f"{path} is empty. Write one example a line, as {_FORMS}.")
    for key, count in unused.items():
        summary.leave_out("fields that are not learned", f"{key!r} in {counted(count, 'example')}")
    summary.show("example", {f'with "{form}"': count for form, count in forms.items()})
    return rows


def _entries(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Each value in the file, after its place."""
    if text.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):  # Then the line at fault is named below.
            for number, row in enumerate(json.loads(text), 1):
                yield f"Example {number} of {path}", row
            return
    # Not str.splitlines, which also splits at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.lstrip("\ufeff").strip():  # Files that were joined keep their marks.
            where = f"Line {number} of {path}"
            yield where, _parse(line, where)


def _parse(line: str, where: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise wb.DataError(
            f"{where} is not JSON ({getattr(error, 'msg', error)}): {line[:60]!r}. "
            f"Write one example a line, as {_FORMS}."
        ) from None


def _form_of(row: Any, where: str) -> str:
    """The key by which mlx-lm recognises the row, in its order of preference."""
    match row:
        case {"prompt": str(), "completion": str()}:
            return "completion"
        case {"prompt": _, "completion": _}:
            pass
        case {"messages": [_, _, *_] as turns}:
            if all(isinstance(turn, dict) and "role" in turn for turn in turns):
                return "messages"
        case {"messages": _}:
            pass
        case {"text": str(text)} if text.strip():
            return "text"
    raise wb.DataError(
        f"{where} is {row!r:.80}, and an example is {_FORMS}. Each text is a string, and a chat "
        'has two or more turns, each with a "role" and its "content".'
    )


def tokenize(rows: Sequence[Row], tokenizer: Any, max_length: int = 2048) -> list[Example]:
    """Each row's tokens, cut to `max_length`. Where there is a prompt, the loss leaves it out."""
    examples, cut = [], []
    for number, row in enumerate(rows, 1):
        is_chat = _form_of(row, f"Example {number}") != "text"
        if is_chat and not tokenizer.has_chat_template:
            raise wb.DataError(
                f"Example {number} has a prompt, and this model has no chat template to put it "
                'in. Load an instruction-tuned model, or write the examples as {"text": ...}.'
            )
        dataset = datasets.create_dataset([row], tokenizer, SimpleNamespace(mask_prompt=is_chat))
        tokens, prompt_length = dataset.process(row)
        if is_chat:
            prompt_length = _shared_length(tokens, _prompt_tokens(row, tokenizer))
            if prompt_length == len(tokens):
                raise wb.DataError(
                    f"The chat template leaves example {number} no answer to learn. Check its last "
                    'turn, or write the examples as {"text": ...}.'
                )
        if prompt_length >= max_length:
            raise wb.DataError(
                f"The prompt of example {number} has {prompt_length} tokens, so max_length="
                f"{max_length} leaves no answer to learn. Raise max_length, or shorten the prompt."
            )
        examples.append((tokens[:max_length], prompt_length))
        if len(tokens) > max_length:
            cut.append(number)
    if cut:
        print(f"Cut the end off {counted(len(cut), 'example')} at {max_length=}: {listed(cut)}.")
    return examples


def _prompt_tokens(row: Row, tokenizer: Any) -> list[int]:
    """The tokens that the model is given when it is to write the row's last turn."""
    if _form_of(row, "") == "completion":
        turns, is_reply = [{"role": "user", "content": row["prompt"]}], True
    else:
        turns, is_reply = row["messages"][:-1], row["messages"][-1]["role"] == "assistant"
    options = {"tools": row.get("tools"), "add_generation_prompt": is_reply, "return_dict": False}
    return tokenizer.apply_chat_template(turns, **options)


def _shared_length(tokens: list[int], prompt: list[int]) -> int:
    """A template may end a prompt with more than the whole chat has, such as a thinking opener."""
    return len(list(itertools.takewhile(bool, map(operator.eq, tokens, prompt))))


def batches(examples: Sequence[Example], batch_size: int) -> Callable[[], Iterator[Any]]:
    """mlx-lm's batches, for `fit`: like lengths together, padded to a few shapes.

    As in mlx-lm, NumPy's global generator orders them, and a last partial batch is left out.
    """
    if not 1 <= batch_size <= len(examples):
        raise wb.DataError(
            f"batch_size={batch_size} must be from 1 to the number of examples, {len(examples)}. "
            "Change it, or add examples."
        )
    if spare := len(examples) % batch_size:
        print(f"Leaving out the longest {counted(spare, 'example')}: a batch takes {batch_size}.")
    longest = max(len(tokens) for tokens, _ in examples)
    return functools.partial(trainer.iterate_batches, examples, batch_size, longest)


class _CountedLoss(mx.array):
    """A scalar like any other, with the `count` by which the trainer weights its batch."""

    count: mx.array


def objective(model: nn.Module, tokens: mx.array, spans: mx.array) -> mx.array:
    """mlx-lm's loss: the mean cross-entropy of the tokens in each row's span.

    The trainer weights each batch by those tokens. An objective that adds to this loss should
    call mlx-lm's `default_loss` instead, and return `(loss, count)`.
    """
    mean, count = trainer.default_loss(model, tokens, spans)
    loss = _CountedLoss(mean)
    loss.count = count
    return loss


def add_adapters(
    model: nn.Module, layers: int = 4, rank: int = 8, scale: float = 20.0, dropout: float = 0.0
) -> dict[str, Any]:
    """Freeze the model, and adapt the linear layers of its last blocks. Gives their settings."""
    if not 1 <= layers <= len(model.layers) or rank < 1:
        raise wb.WorkbenchError(
            f"Cannot adapt layers={layers} at rank={rank}. Choose from 1 to this model's "
            f"{len(model.layers)} blocks, and a rank of at least 1."
        )
    if any("lora_a" in module for module in model.modules()):
        raise wb.WorkbenchError("This model already has adapters. Load it again to start afresh.")
    parameters = {"rank": rank, "scale": scale, "dropout": dropout}
    model.freeze()
    utils.linear_to_lora_layers(model, layers, parameters)
    return {"fine_tune_type": "lora", "num_layers": layers, "lora_parameters": parameters}


def log_answers(
    trainer: wb.Trainer,
    tokenizer: Any,
    examples: Sequence[Example],
    *,
    every: int | None = None,
    max_tokens: int = 24,
) -> Callable[[object], None]:
    """A callback that logs the text "answers": each example's prompt, and what the model writes.

    It runs after each epoch, and also `every` so many steps if that is given. An example with no
    prompt is continued from its middle. Training waits meanwhile, so give only a few.
    """
    if every is not None and every < 1:
        raise wb.WorkbenchError(f"every={every!r} is not a number of steps. Give 1 or more.")
    prompts = [tokens[: length or max(len(tokens) // 2, 1)] for tokens, length in examples]

    def callback(event: object) -> None:
        if isinstance(event, wb.StepFinished) and (every is None or event.step % every):
            return
        texts = []
        with _evaluating(trainer.model) as model:
            for prompt in prompts:
                answer = mlx_lm.generate(model, tokenizer, prompt, max_tokens=max_tokens)
                texts.append(f"{tokenizer.decode(prompt).rstrip()}\n→ {answer}")
        trainer.log(answers="\n\n".join(texts))

    return callback


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[nn.Module]:
    """Dropout would spoil the answers, and use up the random numbers of the next step."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield model.eval()
    finally:
        for module, mode in modes:  # A layer comes before those inside it.
            module.train(mode)


def save_adapter(model: nn.Module, config: dict[str, Any], folder: PathLike) -> Path:
    """Write the folder that `mlx_lm.load(..., adapter_path=folder)` reads."""
    folder = Path(folder).expanduser()
    weights = dict(tree_flatten(model.trainable_parameters()))
    # Weights that were loaded from this folder are read lazily, so read them before it is written.
    mx.eval(weights)
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    return folder


def write_miniature(folder: PathLike, *, width: int = 64, blocks: int = 2) -> str:
    """Write an untrained model of `MODEL`'s architecture, with a tokenizer, for `mlx_lm.load`."""
    from tokenizers import ByteLevelBPETokenizer

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = ByteLevelBPETokenizer()
    texts = [text for row in placement_requests() for text in row.values()]
    tokenizer.train_from_iterator(texts, 384, show_progress=False, special_tokens=["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<end>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": blocks,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        "vocab_size": tokenizer.get_vocab_size(),
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    llama = mlx_lm.models.llama
    model = llama.Model(llama.ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)
    model.save_weights(str(folder / "model.safetensors"))
    return str(folder)
