"""What the tests do with PEFT, sentence-transformers and diffusers, in transformers' environment."""

import warnings
from pathlib import Path

import diffusers
import peft
import sentence_transformers
import tokenizers
import torch
import transformers
from diffusers import StableDiffusionPipeline
from inside_transformers import TOKENS, load, write  # noqa: F401
from sentence_transformers import SentenceTransformer

# What is imported here need not be imported again in each fork.
from transformers import AutoModelForCausalLM, AutoProcessor, BertModel, LlamaForCausalLM  # noqa: F401

import weightlift

ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]),
    "dora": lambda: peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True),
    "embeddings": lambda: peft.LoraConfig(r=2, target_modules=["embed_tokens"], modules_to_save=["lm_head"]),
    "classifier": lambda: peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="SEQ_CLS"),
    "adalora": lambda: peft.AdaLoraConfig(init_r=2, target_r=2, total_step=10, target_modules=["q_proj"]),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
}
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 8}


def assert_same(found, expected):
    assert list(found.state_dict()) == list(expected.state_dict())
    for (name, ours), theirs in zip(found.state_dict().items(), expected.state_dict().values(), strict=True):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs), name


def write_adapter(folder, base, kind="lora", auto="AutoModelForCausalLM", **options):
    model = peft.get_peft_model(getattr(transformers, auto).from_pretrained(base), ADAPTERS[kind]())
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    model.save_pretrained(folder, **options)


def compare_adapted(source, reference, auto="AutoModelForCausalLM", ours=None, **options):
    """Fails unless our model is the one that transformers loads from `reference`. `ours` has further options for us."""
    model_class = getattr(transformers, auto)
    # The layer that an adapter replaces is random.
    torch.manual_seed(0)
    found = weightlift.transformers.from_pretrained(source, model_class, **options, **(ours or {}))
    torch.manual_seed(0)
    expected = model_class.from_pretrained(reference, **options)
    assert_same(found, expected)
    assert found.active_adapters() == expected.active_adapters() and not found.training
    assert [p.requires_grad for p in found.parameters()] == [p.requires_grad for p in expected.parameters()]
    assert torch.equal(found(TOKENS).logits, expected(TOKENS).logits)
    return found.name_or_path


def compare_with_peft(source, reference, base, **options):
    found = weightlift.transformers.from_pretrained(source, dtype="float32", **options)
    expected = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype="float32"), reference)
    assert_same(found, expected.get_base_model())
    assert torch.equal(found(TOKENS).logits, expected(TOKENS).logits)


def fill_adapter(source, reference, base, kind, wrapper="peft", change=None, **options):
    """Fills a new adapter, which must then be the one that PEFT fills. Returns the missing and unexpected names."""

    def build():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(base)
        if wrapper == "transformers":
            model.add_adapter(ADAPTERS[kind](), "mine")
        else:
            model = peft.get_peft_model(model, ADAPTERS[kind](), "mine")
        if change == "second":
            model.add_adapter("other", ADAPTERS[kind]())
        return model.eval()

    found, expected = build(), build()
    if change == "merge":
        found.merge_adapter()
    before = found(TOKENS).logits
    warnings.simplefilter("error", weightlift.LoadWarning)
    keys = weightlift.load_into(found, source, **options)
    weights = peft.load_peft_weights(str(reference), "cpu")
    if wrapper == "transformers":
        weights = {name.removeprefix("base_model.model."): tensor for name, tensor in weights.items()}
    peft.set_peft_model_state_dict(expected, weights, "mine")
    assert_same(found, expected)
    assert not torch.equal(found(TOKENS).logits, before)
    return keys


def _tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "cat": 2, "dog": 3}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", model_max_length=8)


def write_embedder(folder, scratch, routed):
    modules = sentence_transformers.sentence_transformer.modules
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained(scratch)
    _tokenizer().save_pretrained(scratch)

    def encoder():
        return [modules.Transformer(str(scratch)), modules.Pooling(16), modules.Dense(16, 4)]

    first = [modules.Router.for_query_document(encoder(), encoder())] if routed else encoder()
    model = SentenceTransformer(modules=[*first, modules.Normalize()], prompts={"query": "a "}, device="cpu")
    model.save(str(folder), create_model_card=False)


def compare_embedders(source, reference):
    with weightlift.local_folder(source) as folder:
        found = SentenceTransformer(folder, device="cpu")
    expected = SentenceTransformer(str(reference), device="cpu")
    assert_same(found, expected)
    for encode in (SentenceTransformer.encode_query, SentenceTransformer.encode_document):
        ours, theirs = (encode(model, ["a cat", "dog"], convert_to_tensor=True) for model in (found, expected))
        assert torch.equal(ours, theirs)


def write_pipeline(folder):
    """Saves it twice: in shards, and with other values as the variant fp16."""
    torch.manual_seed(0)
    blocks = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 2}
    attention = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    vocabulary = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}
    text_config = transformers.CLIPTextConfig(**SIZES, bos_token_id=0, eos_token_id=1, pad_token_id=1)
    pipeline = StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel(4, cross_attention_dim=16, attention_head_dim=2, **attention, **blocks),
        vae=diffusers.AutoencoderKL(**blocks),
        text_encoder=transformers.CLIPTextModel(text_config),
        tokenizer=transformers.CLIPTokenizer(vocabulary, [], model_max_length=8),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.save_pretrained(folder, max_shard_size="20KB")
    pipeline.unet.half().save_pretrained(Path(folder, "unet"), variant="fp16")


def compare_pipelines(source, reference, **options):
    with weightlift.local_folder(source, **options) as folder:
        found = diffusers.DiffusionPipeline.from_pretrained(folder, **options)
    expected = diffusers.DiffusionPipeline.from_pretrained(reference, **options)
    for name in ("unet", "vae", "text_encoder"):
        assert_same(getattr(found, name), getattr(expected, name))
    ours, theirs = (
        pipeline("a", 8, 8, num_inference_steps=2, generator=torch.manual_seed(0), output_type="pt").images
        for pipeline in (found, expected)
    )
    assert torch.equal(ours, theirs)


def run(code):
    """Returns the names that the code leaves."""
    exec(code, names := {})
    return list(names)
