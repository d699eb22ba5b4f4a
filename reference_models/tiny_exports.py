"""Folders in the form of optimum-intel's exports, whose stages are a few layers each. They need no PyTorch.

Each layer's weights depend only on its name, so `answer` can work out in plain NumPy what a pipeline should write.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import openvino as ov

from ovbisect.numerics.rounding import Array
from reference_models.stateful import ops, variable

WORDS, WIDTH, SIDE, PATCH, BANDS = 48, 16, 32, 16, 80
START, END, IMAGE, USER = 1, 2, 3, 4
"""The ids of the special tokens. The other words are w5, w6 and so on, and any unknown one is w0."""
_SPECIAL = {START: "<s>", END: "</s>", IMAGE: "<image>", USER: "<user>"}
TEMPLATE = "<user> {{ messages[0].content }} <s>"
_MEMORY = np.float32(0.5)

Cache = Literal["state", "inputs", "none"]
Factors = Mapping[str, float]
"""By how much the weights of some layers are scaled."""


def weights(layer: str, rows: int, columns: int = WIDTH) -> Array:
    values = np.random.default_rng(zlib.crc32(layer.encode())).standard_normal((rows, columns), np.float32)
    return values if layer.endswith("table") else values * np.float32(1.5 / rows**0.5)


def _linear(layer: str, x: Any, rows: int, factors: Factors, columns: int = WIDTH) -> Any:
    scaled = weights(layer, rows, columns) * np.float32(factors.get(layer, 1))
    return ops.matmul(x, scaled, False, False, name=layer)


def _lookup(layer: str, ids: Any, factors: Factors) -> Any:
    return ops.gather(weights(layer, WORDS) * np.float32(factors.get(layer, 1)), ids, 0, name=layer)


def _model(name: str, output: Any, inputs: Sequence[Any], sinks: Sequence[Any] = ()) -> Any:
    output.output(0).get_tensor().set_names({name})
    model = ov.Model([ops.result(output)], list(sinks), list(inputs))
    # Two files are paired by their layers' names, and those that OpenVINO makes up differ each time.
    for number, node in enumerate(model.get_ordered_ops()):
        if node.get_friendly_name() == node.get_name():
            node.set_friendly_name(f"{node.get_type_name().lower()}{number}")
    return model


def _ids(name: str = "input_ids") -> Any:
    return ops.parameter([-1, -1], np.int64, name=name)


def text_encoder(factors: Factors) -> Any:
    ids = _ids()
    hidden = _linear("encoder.out", ops.tanh(_lookup("encoder.table", ids, factors)), WIDTH, factors)
    return _model("last_hidden_state", hidden, [ids])


def sound_encoder(factors: Factors) -> Any:
    features = ops.parameter([-1, BANDS, -1], np.float32, name="input_features")
    hidden = _linear("encoder.out", ops.transpose(features, [0, 2, 1]), BANDS, factors)
    return _model("last_hidden_state", hidden, [features])


def vision_embeddings(factors: Factors) -> Any:
    pixels = ops.parameter([-1, 3, SIDE, SIDE], np.float32, name="pixel_values")
    patches = ops.reshape(pixels, [0, -1, 3 * PATCH**2], True)
    return _model("last_hidden_state", _linear("vision.out", patches, 3 * PATCH**2, factors), [pixels])


def text_embeddings(factors: Factors) -> Any:
    ids = _ids("input")
    return _model("inputs_embeds", _lookup("decoder.table", ids, factors), [ids])


def decoder(factors: Factors, takes: str = "input_ids", has_an_encoder: bool = False, cache: Cache = "state") -> Any:
    """Each token's logits come from its own embedding, the sum of all so far, and the mean of the encoder's rows."""
    tokens = _ids() if takes == "input_ids" else ops.parameter([-1, -1, WIDTH], np.float32, name=takes)
    x = _lookup("decoder.table", tokens, factors) if takes == "input_ids" else tokens
    inputs, sinks, sums = [tokens], [], ops.cum_sum(x, 1)
    if cache == "state":
        inputs.append(beams := ops.parameter([-1], np.int32, name="beam_idx"))
        state, rows = variable("sum", [-1, 1, WIDTH]), ops.gather(ops.shape_of(tokens), [0], 0)
        zeros = ops.broadcast(np.float32(0), ops.concat([rows, ops.constant([1, WIDTH])], 0))
        sums = ops.add(sums, ops.gather(ops.read_value(zeros, state), beams, 0))
        sinks.append(ops.assign(ops.gather(sums, [-1], 1), state))
    if cache == "inputs":
        inputs.append(past := ops.parameter([-1, -1, WIDTH], np.float32, name="past_key_values.0"))
        present = ops.concat([past, x], 1)
        present.output(0).get_tensor().set_names({"present.0"})
        sums = ops.add(ops.subtract(sums, ops.reduce_sum(x, [1], True)), ops.reduce_sum(present, [1], True))
    mixed = ops.add(x, ops.multiply(sums, _MEMORY))
    if has_an_encoder:
        inputs.append(encoded := ops.parameter([-1, -1, WIDTH], np.float32, name="encoder_hidden_states"))
        mixed = ops.add(mixed, _linear("decoder.cross", ops.reduce_mean(encoded, [1], True), WIDTH, factors))
    model = _model("logits", _linear("decoder.out", ops.sin(mixed), WIDTH, factors, WORDS), inputs, sinks)
    if cache == "inputs":
        model.add_outputs(present.output(0))
    return model


def write(folder: Path, stages: Mapping[str, Any], template: str | None = None, **config: Any) -> Path:
    """`stages` has the models by their names, of which the only one of an export is empty."""
    folder.mkdir(parents=True, exist_ok=True)
    for stage, model in stages.items():
        name = f"openvino_{stage}_model.xml" if stage else "openvino_model.xml"
        ov.save_model(model, folder / name, compress_to_fp16=False)
    settings = {"decoder_start_token_id": START, "image_token_index": IMAGE, "vision_config": {"image_size": SIDE}}
    (folder / "config.json").write_text(json.dumps(settings | config))
    vocabulary = {_SPECIAL.get(number, f"w{number}"): number for number in range(WORDS)}
    words = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": words}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    if template is not None:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def translator(folder: Path, factors: Factors, **config: Any) -> Path:
    stages = {"encoder": text_encoder(factors), "decoder": decoder(factors, has_an_encoder=True)}
    return write(folder, stages, **config)


def describer(folder: Path, factors: Factors, **further_stages: Any) -> Path:
    stages = {
        "vision_embeddings": vision_embeddings(factors),
        "text_embeddings": text_embeddings(factors),
        "language": decoder(factors, takes="inputs_embeds"),
    }
    return write(folder, stages | further_stages, TEMPLATE)


def encoded(ids: Sequence[int]) -> Array:
    """Returns what the text encoder gives."""
    return np.tanh(weights("encoder.table", WORDS)[list(ids)].astype(np.float64)) @ weights("encoder.out", WIDTH)


def answer(prompt: Array, tokens: int, hidden: Array | None = None) -> tuple[list[str], list[Array]]:
    """Returns the words that follow a prompt, given as ids or as embeddings, and the logits that chose each."""
    table, words, all_logits = weights("decoder.table", WORDS).astype(np.float64), [], []
    rows = list(table[prompt] if prompt.ndim == 1 else prompt)
    context = 0 if hidden is None else hidden.mean(axis=0) @ weights("decoder.cross", WIDTH)
    for _ in range(tokens):
        all_logits.append(np.sin(rows[-1] + _MEMORY * sum(rows) + context) @ weights("decoder.out", WIDTH, WORDS))
        token = int(all_logits[-1].argmax())
        words.append(_SPECIAL.get(token, f"w{token}"))
        rows.append(table[token])
    return words, all_logits
