"""Tiny encoders and rerankers with random weights, and sentence-transformers' scores for them."""

import shutil
import string
from functools import cache

from tests.support.checkpoints import _new_folder, tiny_checkpoint

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
POSITIONS = 48
QUERY = "why is the sky blue"
DOCUMENTS = ["Grass is green.", "", "Air scatters blue light, é🙂!", "a", "the light in the water and the sky " * 80]
PAIR_TEMPLATE = "{% for each in messages %}<{{ each.role }}>: {{ each.content }}\n{% endfor %}The answer is"

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
_OWN_SETTINGS = {
    "modernbert": {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2, "bos_token_id": 0, "eos_token_id": 2},
    "distilbert": {"hidden_dim": 48},
    "albert": {"embedding_size": 16},
    "deberta-v2": {"relative_attention": True, "pooler_hidden_size": 32, "pos_att_type": ["p2c", "c2p"]},
}


@cache
def encoder_checkpoint(model_type, auto_class="AutoModel", num_labels=1):
    """A checkpoint as Transformers saves it, with no file of sentence-transformers. Copy it before altering it."""
    import torch
    import transformers

    folder = _new_folder(model_type)
    tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", "the", "sky", "blue", "light", "is", *"!,.0123456789"]
    tokens += [prefix + letter for letter in string.ascii_lowercase for prefix in ("", "##")]
    tokenizer = transformers.BertTokenizer({token: index for index, token in enumerate(tokens)})
    has_offset = "roberta" in model_type or model_type in ("camembert", "mpnet")
    tokenizer.model_max_length = POSITIONS
    inputs = [
        "input_ids",
        "attention_mask",
        *(["token_type_ids"] if model_type in ("bert", "electra", "albert") else []),
    ]
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = inputs
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=len(tokens),
        max_position_embeddings=POSITIONS + 2 * has_offset,
        pad_token_id=1,
        num_labels=num_labels,
        initializer_range=0.2,
        **_SIZES | _OWN_SETTINGS.get(model_type, {}),
    )
    torch.manual_seed(0)
    getattr(transformers, auto_class).from_config(config).save_pretrained(folder)
    return folder


def cross_encoder_checkpoint(model_type):
    return encoder_checkpoint(model_type, "AutoModelForSequenceClassification")


@cache
def classifier_reranker(family, template=PAIR_TEMPLATE):
    """A decoder with a sequence classification head."""
    import torch
    from transformers import AutoModelForSequenceClassification

    folder = _with_template(family, template)
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(tiny_checkpoint(family), num_labels=1, pad_token_id=0)
    torch.nn.init.normal_(model.score.weight, std=0.2)
    model.save_pretrained(folder)
    return folder


@cache
def logit_reranker(family):
    """A decoder in the layout of Qwen3-Reranker, whose score is the log-odds of two tokens."""
    from sentence_transformers import CrossEncoder
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.cross_encoder.modules import LogitScore

    model = Transformer(str(_with_template(family, PAIR_TEMPLATE)), transformer_task="text-generation")
    prompts = {"prompts": {"web": "Judge the document.", "code": "Judge the code."}, "default_prompt_name": "web"}
    CrossEncoder(modules=[model, LogitScore(70, 90)], **prompts).save(str(folder := _new_folder("reranker")))
    return folder


def _with_template(family, template):
    from transformers import AutoTokenizer

    folder = shutil.copytree(tiny_checkpoint(family), _new_folder("reranker") / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder, model_max_length=2 * POSITIONS, pad_token="<|endoftext|>")
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def expected_scores(model, query=QUERY, documents=DOCUMENTS, max_length=None, **options):
    from sentence_transformers import CrossEncoder

    reference = CrossEncoder(
        str(model), device="cpu", max_length=max_length, local_files_only=True, model_kwargs={"dtype": "float32"}
    )
    return reference.predict([(query, each) for each in documents], batch_size=1, show_progress_bar=False, **options)


def scores_of(ranking):
    """Return the scores in the order of the documents."""
    return [each.relevance_score for each in sorted(ranking.results, key=lambda each: each.index)]
