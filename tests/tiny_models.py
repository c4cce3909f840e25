"""Tiny random models of each family, built offline, with real tokenizers and chat templates."""

import json
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer

FAMILIES = ("llama", "qwen2", "qwen3", "ministral3", "qwen3_5")
WIDTH, INNER, HEADS, KV_HEADS, HEAD = 64, 128, 4, 2, 16

CORPUS = """You are a person answering a survey. Answer with one letter.
system user assistant Yes No Male Female Excellent Very good Good Fair Poor Agree Disagree
How is your health in general? What is your sex, race, age and marital status? Are you married?
When asked about your work, job, income, school, union or children, you answered that you were not.
I said that I was employed, and I have never had many hours in the last year. Tell me about it."""
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|" + WORDS

# Each template has its family's trap: a date and BOS, a default system prompt, or thinking.
LLAMA = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>"
    "{{ '\n\n' }}{% if m.role == 'system' %}{{ strftime_now('%Y') + '\n' }}{% endif %}"
    "{{ m.content | trim }}<|eot_id|>{% endfor %}{% if add_generation_prompt %}"
    "<|start_header_id|>assistant<|end_header_id|>{{ '\n\n' }}{% endif %}"
)
QWEN = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are Qwen.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINKING = QWEN + (
    "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
MISTRAL = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}"
    "[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]{% elif m.role == 'user' %}"
    "[INST]{{ m.content }}[/INST]{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)
QWEN_CONTROLS = ["<|endoftext|>", "<|im_end|>", "<|im_start|>"]
CHATS = {  # The first two control tokens are BOS and EOS.
    "llama": (
        LLAMA,
        ["<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"],
    ),
    "qwen2": (QWEN, QWEN_CONTROLS),
    "qwen3": (THINKING, QWEN_CONTROLS),
    "qwen3_5": (THINKING, QWEN_CONTROLS),
    "ministral3": (
        MISTRAL,
        ["<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"],
    ),
}

CONFIGS = {
    "llama": {
        "architectures": ["LlamaForCausalLM"],
        "rope_theta": 10000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 256,
        },
    },
    "qwen2": {"architectures": ["Qwen2ForCausalLM"], "rope_theta": 1e6},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "rope_theta": 1e6},
    "ministral3": {
        "architectures": ["Ministral3ForCausalLM"],
        "rope_parameters": {
            "rope_type": "yarn",
            "type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 256,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
    "qwen3_5": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "full_attention_interval": 2,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.5,
            "mrope_section": [2, 1, 1],
            "mrope_interleaved": True,
        },
    },
}


def tiny_model(directory, family="llama", layers=2):
    """A chat model in `folder`, the same every time. Building it needs no torch."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": family,
        "vocab_size": _write_chat_tokenizer(directory, family),
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD,
        "hidden_act": "silu",
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": family in ("llama", "qwen3"),
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 1,
        "dtype": "float32",
    } | CONFIGS[family]
    if family == "qwen3_5":
        config["layer_types"] = ["linear_attention", "full_attention"] * (layers // 2)
    _write_json(directory / "config.json", config)
    _write_weights(directory, _chat_shapes(config), norms_at=0.0 if family == "qwen3_5" else 1.0)
    return directory


def tiny_encoder(directory):
    """A one-layer sentence-transformers model in `folder`, with 32 dimensions."""
    directory = Path(directory)
    (directory / "1_Pooling").mkdir(parents=True, exist_ok=True)
    characters = string.ascii_lowercase + string.digits
    words = sorted(set(CORPUS.lower().translate(str.maketrans("", "", ".,?")).split()))
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *string.punctuation]
    pieces = list(dict.fromkeys([*pieces, *(f"##{c}" for c in characters), *words]))
    tokenizer = Tokenizer(models.WordPiece({p: n for n, p in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(directory / "tokenizer.json"))
    files = {
        "tokenizer_config.json": {"tokenizer_class": "BertTokenizer", "model_max_length": 256},
        "sentence_bert_config.json": {"max_seq_length": 256},
        "1_Pooling/config.json": {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True},
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (path, kind) in enumerate([("", "Transformer"), ("1_Pooling", "Pooling")])
        ],
        "config.json": {
            "architectures": ["BertModel"],
            "model_type": "bert",
            "vocab_size": len(pieces),
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "max_position_embeddings": 256,
        },
    }
    for name, content in files.items():
        _write_json(directory / name, content)
    layer = "encoder.layer.0"
    dense = [f"{layer}.attention.self.{part}" for part in ("query", "key", "value")]
    dense += [f"{layer}.{part}.dense" for part in ("attention.output", "intermediate", "output")]
    dense += ["pooler.dense"]
    norms = [f"{at}.LayerNorm" for at in ("embeddings", f"{layer}.attention.output")]
    norms += [f"{layer}.output.LayerNorm"]
    rows = {"word": len(pieces), "position": 256, "token_type": 2}
    shapes = {f"embeddings.{kind}_embeddings.weight": (count, 32) for kind, count in rows.items()}
    shapes |= {f"{name}.weight": (32, 32) for name in dense}
    shapes |= {f"{name}.weight": (32,) for name in norms}
    shapes |= {f"{name}.bias": (32,) for name in dense + norms}
    _write_weights(directory, shapes, norms_at=1.0)
    return directory


def tiny_judge(directory):
    """The tiny encoder with a random head for natural language inference."""
    tiny_encoder(directory)
    config = json.loads((directory / "config.json").read_text())
    config["architectures"] = ["BertForSequenceClassification"]
    config["id2label"] = {0: "contradiction", 1: "neutral", 2: "entailment"}
    (directory / "config.json").write_text(json.dumps(config))
    weights = {f"bert.{k}": v for k, v in load_file(directory / "model.safetensors").items()}
    weights["classifier.weight"] = np.random.default_rng(0).normal(0, 3, (3, 32)).astype("f4")
    weights["classifier.bias"] = np.zeros(3, "f4")
    save_file(weights, directory / "model.safetensors", metadata={"format": "pt"})
    return directory


def _write_chat_tokenizer(directory, family):
    template, controls = CHATS[family]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    letters = "".join(f" {letter}" for letter in string.ascii_uppercase)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = BpeTrainer(
        vocab_size=448, special_tokens=controls, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([CORPUS, *[letters] * 9], trainer)
    if template is THINKING:
        tokenizer.add_tokens(["<think>", "</think>"])  # As in Qwen3, not marked as special.
    if "bos_token" in template:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{controls[0]} $A", special_tokens=[(controls[0], 0)]
        )
    tokenizer.save(str(directory / "tokenizer.json"))
    _write_json(
        directory / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": controls[0],
            "eos_token": controls[1],
            "chat_template": template,
        },
    )
    return 464  # Real models pad their vocabulary too.


def _chat_shapes(config):
    family = config["model_type"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], WIDTH)}
    shapes["model.norm.weight"] = (WIDTH,)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], WIDTH)
    kinds = config.get("layer_types", ["full_attention"] * config["num_hidden_layers"])
    for layer, kind in enumerate(kinds):
        parts = {
            "input_layernorm.weight": (WIDTH,),
            "post_attention_layernorm.weight": (WIDTH,),
            "mlp.gate_proj.weight": (INNER, WIDTH),
            "mlp.up_proj.weight": (INNER, WIDTH),
            "mlp.down_proj.weight": (WIDTH, INNER),
        }
        parts |= _attention_shapes(family) if kind == "full_attention" else _linear_shapes()
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
    return shapes


def _attention_shapes(family):
    gated = 2 if family == "qwen3_5_text" else 1
    rows = {"q": HEADS * HEAD * gated, "k": KV_HEADS * HEAD, "v": KV_HEADS * HEAD}
    shapes = {f"{part}_proj.weight": (count, WIDTH) for part, count in rows.items()}
    shapes["o_proj.weight"] = (WIDTH, HEADS * HEAD)
    if family == "qwen2":
        shapes |= {f"{part}_proj.bias": (count,) for part, count in rows.items()}
    if family.startswith("qwen3"):
        shapes |= {"q_norm.weight": (HEAD,), "k_norm.weight": (HEAD,)}
    return {f"self_attn.{name}": shape for name, shape in shapes.items()}


def _linear_shapes():
    keys, values = 2 * 32, 4 * 32
    shapes = {
        "in_proj_qkv.weight": (2 * keys + values, WIDTH),
        "in_proj_z.weight": (values, WIDTH),
        "in_proj_a.weight": (4, WIDTH),
        "in_proj_b.weight": (4, WIDTH),
        "conv1d.weight": (2 * keys + values, 1, 4),
        "dt_bias": (4,),
        "A_log": (4,),
        "norm.weight": (32,),
        "out_proj.weight": (WIDTH, values),
    }
    return {f"linear_attn.{name}": shape for name, shape in shapes.items()}


def _write_weights(directory, shapes, norms_at):
    random = np.random.default_rng(0)
    weights = {}
    for name, shape in shapes.items():
        spread = shape[-1] ** -0.5 if len(shape) > 1 else 0.1
        weights[name] = random.normal(0, spread, shape).astype(np.float32)
        if name.lower().endswith("norm.weight"):
            weights[name] += 1.0 if "linear_attn" in name else norms_at
    save_file(weights, directory / "model.safetensors", metadata={"format": "pt"})


def _write_json(path, content):
    path.write_text(json.dumps(content, indent=1))
