import json

import pytest


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KDIST_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def encode_varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encode_varint(value >> 7)


def encode_message(*fields):
    """Serialize (field number, value) pairs as protobuf, which saves a dependency on onnx."""
    content = b""
    for number, value in fields:
        if isinstance(value, int):
            content += encode_varint(number << 3) + encode_varint(value)
        else:
            data = value.encode() if isinstance(value, str) else value
            content += encode_varint(number << 3 | 2) + encode_varint(len(data)) + data
    return content


def encode_value_info(name, element_type, shape):
    dims = [(1, encode_message((2 if isinstance(size, str) else 1, size))) for size in shape]
    tensor = encode_message((1, element_type), (2, encode_message(*dims)))
    return encode_message((1, name), (2, encode_message((1, tensor))))


@pytest.fixture
def build_network():
    """A function that serializes an ONNX model whose output is the sum of `table[input]`.

    The sum runs over the inputs named `*_ids`. With `location`, the table is external data.
    """

    def build(table, input_names=("input_ids",), dtype="int64", location=None):
        def encode_node(operator, inputs, output):
            return 1, encode_message(*((1, name) for name in inputs), (2, output), (4, operator))

        fields = [(1, table.shape[0]), (1, table.shape[1]), (2, 1), (8, "table")]
        if location:
            fields += [(13, encode_message((1, "location"), (2, location))), (14, 1)]
        else:
            fields.append((9, table.tobytes()))
        summed = [name for name in input_names if name.endswith("_ids")]
        graph = [encode_node("Gather", ["table", name], f"{name}_rows") for name in summed]
        graph.append(encode_node("Sum", [f"{name}_rows" for name in summed], "states"))
        graph += [encode_node("Identity", ["table"], "pooled"), (5, encode_message(*fields))]
        for name in input_names:
            declaration = {"int32": 6, "int64": 7}[dtype], ["batch", "length"]
            if name.startswith("past"):
                declaration = 1, ["batch", 2, "past_length", 3]
            graph.append((11, encode_value_info(name, *declaration)))
        graph.append((12, encode_value_info("pooled", 1, table.shape)))
        graph.append((12, encode_value_info("states", 1, ["batch", "length", table.shape[1]])))
        opset = encode_message((2, 17))
        return encode_message((1, 8), (8, opset), (7, encode_message((2, "graph"), *graph)))

    return build


@pytest.fixture
def describe_tokenizer():
    """A function that returns a WordPiece `tokenizer.json`, with markers around each text."""

    def describe(pieces, prefix=(), suffix=()):
        model = {
            "type": "WordPiece",
            "vocab": {piece: i for i, piece in enumerate(pieces)},
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        }
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        start, end = (
            [{"SpecialToken": {"id": marker, "type_id": 0}} for marker in markers]
            for markers in (prefix, suffix)
        )
        processor = {
            "type": "TemplateProcessing",
            "single": [*start, first, *end],
            "pair": [*start, first, *end, second, *end],
            "special_tokens": {
                marker: {"id": marker, "ids": [pieces.index(marker)], "tokens": [marker]}
                for marker in (*prefix, *suffix)
            },
        }
        description = {"version": "1.0", "added_tokens": [], "model": model}
        description |= {"pre_tokenizer": {"type": "Whitespace"}, "post_processor": processor}
        return json.dumps(description).encode()

    return describe
