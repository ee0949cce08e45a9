"""What the tests do with transformers, in its own environment."""

import gc
import os
import tempfile
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM

import weightlift.transformers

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
    assert torch.equal(found(TOKENS, **inputs).logits, expected(TOKENS, **inputs).logits)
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
