"""What the tests do with transformers, in its own environment."""

import gc
import os
import tempfile
import warnings
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors import safe_open

# What is imported here need not be imported again in each fork.
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

import weightlift.transformers
from weightlift import _pretrained

TOKENS = torch.tensor([[5, 90, 33, 120, 7]])


def write(folder, kind, auto="AutoModelForCausalLM", dtype="bfloat16", **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **config)
    getattr(transformers, auto).from_config(config, dtype=dtype).save_pretrained(folder, max_shard_size="1MB")


def compare(source, reference, auto="AutoModelForCausalLM", **options):
    """Fails unless our model is the one that transformers loads from `reference`."""
    model_class = getattr(transformers, auto)
    found = weightlift.transformers.from_pretrained(source, model_class, **options)
    expected = model_class.from_pretrained(reference, **options)
    assert type(found) is type(expected) and not found.training
    assert len(list(found.parameters())) == len(list(expected.parameters())), "the same weights are tied"
    for (name, ours), theirs in zip(found.state_dict().items(), expected.state_dict().values(), strict=True):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs), name
    inputs = {"decoder_input_ids": TOKENS} if found.config.is_encoder_decoder else {}
    assert torch.equal(found(TOKENS, **inputs)[0], expected(TOKENS, **inputs)[0])
    if found.can_generate():
        assert found.generation_config.to_dict() == expected.generation_config.to_dict()
    assert found.config._attn_implementation == expected.config._attn_implementation
    return found.name_or_path


def load(source, auto="AutoModelForCausalLM", **options):
    """The names of the parameters that torch allocated itself, and so do not share the loader's memory."""
    model = weightlift.transformers.from_pretrained(source, getattr(transformers, auto), **options)
    return [name for name, parameter in model.named_parameters() if parameter.untyped_storage().resizable()]


def chat(source, reference):
    """Both tokenizers' tokens for a chat, and what is left in the temporary folder afterwards."""
    tempfile.tempdir = None
    ours, theirs = weightlift.transformers.tokenizer(source), transformers.AutoTokenizer.from_pretrained(reference)
    question = [{"role": "user", "content": "Où est Paris ?"}]
    tokens = [each.apply_chat_template(question)["input_ids"] for each in (ours, theirs)]
    del ours
    gc.collect()
    return tokens, [path.name for path in Path(os.environ["TMPDIR"]).glob("weightlift-*")]


def fill_an_empty_model(folder):
    import accelerate

    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    try:
        weightlift.load_into(model, folder)
        raise AssertionError("its rotary tables have no values")
    except weightlift.Error as error:
        assert "init_empty_weights()" in error.hint and "tie_weights()" in error.hint
    with accelerate.init_empty_weights():
        model = AutoModelForCausalLM.from_config(config).eval()
    model.tie_weights()
    assert weightlift.load_into(model, folder) == ([], [])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model(TOKENS).logits, AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits)


def fill_after_to_empty(folder, auto="AutoModelForCausalLM"):
    """The error for a model that `to_empty` gave memory. One that was built as usual must load."""
    model_class, config = getattr(transformers, auto), transformers.AutoConfig.from_pretrained(folder)
    for dtype in (torch.bfloat16, torch.float32):
        weightlift.load_into(model := model_class.from_config(config, dtype=dtype).eval(), folder, strict=False)
    assert torch.equal(model(TOKENS)[0], model_class.from_pretrained(folder)(TOKENS)[0])
    with torch.device("meta"):
        model = model_class.from_config(config)
    # Freed memory may hold the right values by chance.
    for buffer in model.to_empty(device="cpu").buffers():
        buffer.fill_(1)
    try:
        weightlift.load_into(model, folder, strict=False)
    except weightlift.Error as error:
        return str(error)


def _contents(folder):
    """Each small file's text, and each weight file's metadata and tensors."""
    found = {}
    for path in Path(folder).glob("[!.]*"):
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                tensors = ((name, file.get_tensor(name)) for name in file.offset_keys())
                found[path.name] = file.metadata(), {name: (t.dtype, t.tolist()) for name, t in tensors}
        elif path.name not in ("SHA256SUMS", "weightlift.json"):
            found[path.name] = path.read_bytes()
    return found


def save_both_ways(source, folder, auto="AutoModelForCausalLM", with_tokenizer=False, **options):
    """Fails unless we write what transformers writes, and it loads that. Returns the names of the files."""
    model_class, ours, theirs = getattr(transformers, auto), Path(folder, "ours"), Path(folder, "theirs")
    model = model_class.from_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source) if with_tokenizer else None
    weightlift.transformers.save_pretrained(model, ours, tokenizer=tokenizer, **options)
    model.save_pretrained(theirs, **options)
    if tokenizer:
        tokenizer.save_pretrained(theirs)
    assert _contents(ours) == _contents(theirs)
    loaded, info = model_class.from_pretrained(ours, variant=options.get("variant"), output_loading_info=True)
    assert not any(info.values()), info
    inputs = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    assert torch.equal(loaded(TOKENS, **inputs).logits, model(TOKENS, **inputs).logits)
    return sorted(_contents(ours))


def save(source, dest, **options):
    return weightlift.transformers.save_pretrained(AutoModelForCausalLM.from_pretrained(source), dest, **options)


def copied_to_save(source):
    """The number of tensors that would be written, and the names of those that are not the model's own memory."""
    model = AutoModelForCausalLM.from_pretrained(source)
    own = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}
    with tempfile.TemporaryDirectory() as folder:
        (weights,) = _pretrained.save_without_weights(model, Path(folder), {})
        assert not list(Path(folder).glob("*.safetensors"))
    return len(weights.tensors), [tensor.name for tensor in weights.tensors if tensor.memory.data_ptr() not in own]


def write_tokenizer(folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "où": 1}, unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages }}").save_pretrained(folder)


def vocabulary(source, **options):
    return weightlift.transformers.tokenizer(source, **options).get_vocab()


def tokenizer_class(source):
    return type(weightlift.transformers.tokenizer(source)).__name__


def tokenizer_keeps_its_files(source):
    class Recording(transformers.PreTrainedTokenizerFast):
        @classmethod
        def from_pretrained(cls, folder):
            cls.folder = folder
            return super().from_pretrained(folder)

    tokenizer = weightlift.transformers.tokenizer(source, Recording)
    gc.collect()
    return (tokenizer.folder / "tokenizer.json").exists()


def module_of_class(source, **options):
    return type(weightlift.transformers.from_pretrained(source, **options)).__module__


def changes_a_given_config(source):
    config = transformers.AutoConfig.from_pretrained(source)
    before = config.to_dict()
    weightlift.transformers.from_pretrained(source, config=config, dtype="float16")
    return config.to_dict() != before


def compare_dequantized(source):
    compare(source, source, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))


def generate(source, **options):
    return weightlift.transformers.from_pretrained(source, **options).generate()


def seeded_loads_agree(source, auto, **options):
    """Whether we and transformers give the parameters that the checkpoint lacks the same values, from the same seed."""
    model_class = getattr(transformers, auto)
    torch.manual_seed(0)
    found = weightlift.transformers.from_pretrained(source, model_class, **options)
    torch.manual_seed(0)
    return all(map(torch.equal, found.parameters(), model_class.from_pretrained(source, **options).parameters()))


def warnings_of(source, auto="AutoModelForCausalLM", **options):
    """The codes of the warnings that a load gives."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load(source, auto, **options)
    return [warning.message.code for warning in caught if warning.category is weightlift.LoadWarning]
