"""A tokenizer and language models that are made here, for TRL and sentence-transformers."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["[pad]", "[unk]", "[end]", *"abcdefghij"]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 8, "intermediate_size": 16}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}


def sentences(seed, count=16):
    picks = torch.randint(3, len(WORDS), (count, 4), generator=torch.Generator().manual_seed(seed))
    return [" " + " ".join(WORDS[index] for index in row) for row in picks]


def tokenizer():
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[unk]"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "[pad]", "unk_token": "[unk]", "eos_token": "[end]"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, model_max_length=32, **special
    )


def save(folder, model_class, config):
    torch.manual_seed(0)
    model_class(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def save_llama(folder):
    return save(folder, transformers.LlamaForCausalLM, transformers.LlamaConfig(**SIZES))


def save_bert(folder):
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(**SIZES, **still, max_position_embeddings=32)
    return save(folder, transformers.BertModel, config)
