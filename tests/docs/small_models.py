"""Small models with the inputs and outputs of those that the guides download or export."""

import json

import numpy as np

from tests.support.graphs import parse, save, seeded

_WORDS = ["The", "Ġfirst", "Ġtrain", "Ġleaves", "Ġin", "Ġthe", "Ġmorning", "."]
_SPECIAL = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def write_hub(folder):
    """Lays the files out as Hugging Face's addresses do."""
    minilm, whisper = (folder / f"Xenova/{name}/resolve/main/onnx" for name in ("all-MiniLM-L6-v2", "whisper-tiny"))
    minilm.mkdir(parents=True)
    whisper.mkdir(parents=True)
    text = """(int64[B,T] input_ids, int64[B,T] attention_mask, int64[B,T] token_type_ids)
        => (float[B,T,384] last_hidden_state) {
        kept = Mul(input_ids, attention_mask)  ids = Add(kept, token_type_ids)  numbers = Cast<to=1>(ids)
        column = Unsqueeze(numbers, last)  last_hidden_state = Mul(column, w) }"""
    for seed, name in enumerate(["model.onnx", "model_quantized.onnx"]):
        save(parse(text, last=np.array([2]), w=seeded(384, seed=seed, scale=0.01)), minilm / name)

    text = (
        "(float[B,M,T] input_features) => (float[B,M,T] last_hidden_state) { last_hidden_state = Tanh(input_features) }"
    )
    save(parse(text), whisper / "encoder_model.onnx")
    # The length of its cache chooses the next word, so it says the sentence only if the daemon keeps its state.
    text = """(int64[1,T] input_ids, float[1,80,3000] encoder_hidden_states, bool[1] use_cache_branch, float[1,P] past)
        => (float[1,1,13] logits, float[1,N] present) {
        new = Cast<to=1>(input_ids)  present = Concat<axis=1>(past, new)  length = Shape<start=1>(present)
        logits = Gather<axis=1>(table, length) }"""
    save(parse(text, table=np.eye(1024, 13, -4, dtype="f4")[None]), whisper / "decoder_model_merged.onnx")
    tokenizer = {
        "model": {"vocab": {word: number for number, word in enumerate(_WORDS)}},
        "added_tokens": [{"content": name, "id": number} for number, name in enumerate(_SPECIAL, len(_WORDS))],
    }
    (whisper.parent / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def write_detr(folder):
    """Whatever the picture, it finds what the real one finds in the camera guide's."""
    folder.mkdir()
    scores = np.float32([0.998, 0.9931, 0.993])
    logits = np.log(np.column_stack([np.diag(scores) + 1e-9, 1 - scores]))
    corners = np.array([[171, 20, 411, 286], [0, 1, 600, 396], [324, 65, 426, 329]]) / [600, 400, 600, 400]
    boxes = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    text = """(float[1,3,480,640] pixel_values) => (float[1,3,4] logits, float[1,3,4] pred_boxes) {
        most = ReduceMax<keepdims=0>(pixel_values)  nothing = Mul(most, zero)
        logits = Add(nothing, known)  pred_boxes = Add(nothing, boxes) }"""
    weights = {"zero": np.float32(0), "known": logits[None].astype("f4"), "boxes": boxes[None].astype("f4")}
    save(parse(text, **weights), folder / "model.onnx")
    labels = dict(enumerate(["cup", "dining table", "spoon"]))
    (folder / "config.json").write_text(json.dumps({"model_type": "detr", "id2label": labels}))
