"""Models that keep their heads or get new ones: classifiers, timm, sentences and Whisper."""

import functools
import json
import string
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

import overspill
from hub_support import keep_code_in, serving
from load_support import CAUSAL, edit, saved, with_own_code
from recipe_support import (  # noqa: F401
    EXAMPLES,
    assert_trained_alike,
    device,
    in_a_folder,
    pool_of,
    run_both,
    run_example,
)
from support import assert_identical_weights

pytestmark = pytest.mark.usefixtures("in_a_folder")

BERT, EMBEDDER = "distilbert/distilbert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"
CLASSIFIER = hf.AutoModelForSequenceClassification
TEXTS = ["The sky is blue.", "My cat is asleep."]


@pytest.fixture
def bert(in_a_folder):  # noqa: F811
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    words += [f"##{letter}" for letter in string.ascii_lowercase]
    hf.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(BERT)
    sizes = {"dim": 64, "hidden_dim": 192, "n_heads": 4, "max_position_embeddings": 64}
    hf.DistilBertForMaskedLM(hf.DistilBertConfig(vocab_size=64, **sizes)).save_pretrained(BERT)


def test_every_example_has_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_recipes_*.py"))
    assert len(EXAMPLES) == 8
    assert all(f'"{title}"' in tests for title in EXAMPLES)


def test_the_classifier_example(tight, bert):
    plain, ours = run_both("Classifiers", tight, CLASSIFIER.from_pretrained)
    assert_trained_alike(plain, ours)
    assert_identical_weights(overspill.load("classifier", **tight), ours["model"])


def test_the_example_of_auto_class(tight, bert):
    def load(name, auto_class, **arguments):
        return auto_class.from_pretrained(name, **arguments)

    plain, ours = run_both("Choosing the class", tight | {"ram": "600KiB"}, load)
    for name in ("model", "encoder"):
        assert type(ours[name]) is type(plain[name])
        assert_identical_weights(ours[name], plain[name])


@pytest.mark.parametrize("labels", [{"num_labels": 3}, {"id2label": {0: "a", 1: "b", 2: "c"}}])
def test_labels_make_a_language_model_a_classifier(tmp_path, labels):
    model = overspill.load(saved(tmp_path), device="cpu", **labels)
    assert type(model) is hf.LlamaForSequenceClassification
    assert model(torch.arange(4)[None]).logits.shape == (1, 3)


def test_a_head_with_labels_keeps_its_kind(bert):
    hf.AutoModelForTokenClassification.from_pretrained(BERT, num_labels=5).save_pretrained("tags")
    with pytest.raises(overspill.FormatError, match="ignore_mismatched_sizes=True"):
        overspill.load("tags", num_labels=3)
    model = overspill.load("tags", num_labels=3, ignore_mismatched_sizes=True)
    assert (type(model), model.num_labels) == (hf.DistilBertForTokenClassification, 3)


def test_labels_for_a_model_with_no_classifier_are_refused():
    hf.MambaConfig().save_pretrained("mamba")
    with pytest.raises(overspill.Error, match=r"no classifier for 'mamba'.*auto_class"):
        overspill.load("mamba", num_labels=3)


def test_a_model_with_its_own_code_loads_as_it_was_saved(tmp_path, monkeypatch):
    keep_code_in(monkeypatch, tmp_path)
    folder = with_own_code(saved(tmp_path / "model"), 1)
    classes = {CAUSAL.__name__: "own.Own", CLASSIFIER.__name__: "own.Judge"}
    edit(folder / "config.json", auto_map=classes)
    assert type(overspill.load(folder, trust_remote_code=True)).__name__ == "Own"


def save_timm(folder, classes):
    timm = pytest.importorskip("timm")
    sizes = {"embed_dim": 64, "depth": 8}
    model = timm.create_model("test_vit", num_classes=classes, **sizes).eval()
    timm.models._hub.save_for_hf(model, folder, model_args=sizes, safe_serialization=True)
    return model


def test_the_timm_example(tight):
    original = save_timm("timm/resnet18.a1_in1k", 7).to(tight["device"])
    ours = run_example("timm", functools.partial(overspill.load, **tight), overspill.AdamW)
    pixels = ours["processor"](ours["image"])["pixel_values"].to(tight["device"])
    torch.testing.assert_close(ours["logits"], original(pixels))


@pytest.mark.parametrize("classes", [0, 7])
def test_a_timm_model_gets_a_new_head_or_none(tight, classes):
    original = save_timm("vit", classes).to(tight["device"])
    pixels = torch.randn(1, 3, 160, 160, device=tight["device"])
    model = overspill.load("vit", num_labels=3, ignore_mismatched_sizes=classes > 0, **tight)
    features = original.forward_head(original.forward_features(pixels), pre_logits=True)
    torch.testing.assert_close(model(pixels).logits, model.timm_model.head(features))
    assert model.timm_model.head.weight.shape == (3, 64)
    bare = overspill.load("vit", auto_class=hf.AutoModel if classes else None, **tight)
    torch.testing.assert_close(bare(pixels).pooler_output, features)


@pytest.fixture
def st(bert):
    st = pytest.importorskip("sentence_transformers")
    model = st.SentenceTransformer(BERT, prompts={"query": "find "})
    model.append(st.sentence_transformer.modules.Dense(64, 24))
    model.save(EMBEDDER, create_model_card=False)
    return st


def test_the_sentence_example_and_resuming_it(st, tight, monkeypatch):
    pytest.importorskip("datasets")
    plain, ours = run_both("sentence-transformers", tight, st.SentenceTransformer)
    assert ours["embeddings"].shape == (2, 24)
    torch.testing.assert_close(ours["embeddings"], plain["embeddings"])
    assert_trained_alike(plain, ours)
    assert_identical_weights(st.SentenceTransformer("embedder"), ours["model"])

    model, pools = overspill.load(EMBEDDER, **tight), []
    monkeypatch.setattr(
        st.SentenceTransformer, "_post_init", lambda each: pools.append(pool_of(each[0]))
    )
    loss = type(ours["trainer"].loss)(model)
    trainer = st.SentenceTransformerTrainer(model, ours["args"], ours["pairs"], loss=loss)
    trainer._load_from_checkpoint("embedder/checkpoint-2")
    assert pools == [pool_of(model)]
    assert_identical_weights(model, ours["model"])


def test_a_sentence_model_from_the_hub_with_arguments(st, tight, tmp_path, monkeypatch):
    plain = st.SentenceTransformer(EMBEDDER, truncate_dim=8, model_kwargs={"dtype": "bfloat16"})
    with serving(monkeypatch, tmp_path) as hub:
        hub.push("someone/embedder", tmp_path / BERT)
        hub.push("someone/embedder", tmp_path / EMBEDDER, branch="v1")
        arguments = {"revision": "v1", "truncate_dim": 8, "dtype": "bfloat16"}
        model = overspill.load("someone/embedder", cache_dir="cache", **arguments, **tight)
    assert pool_of(model)
    assert list(Path("cache").rglob("2_Dense/model.safetensors"))
    torch.testing.assert_close(model.encode_query(TEXTS), plain.encode_query(TEXTS))


def test_other_classes_for_sentences(st, tight):
    load = functools.partial(overspill.load, **tight)
    assert type(load(EMBEDDER, auto_class=hf.AutoModel)) is hf.DistilBertModel
    assert type(load(EMBEDDER, num_labels=3)) is hf.DistilBertForSequenceClassification
    new = load(BERT, auto_class=st.SentenceTransformer)
    torch.testing.assert_close(new.encode(TEXTS), st.SentenceTransformer(BERT).encode(TEXTS))
    (plain := st.CrossEncoder(BERT)).save_pretrained("reranker", create_model_card=False)
    assert type(load("reranker")) is hf.DistilBertForSequenceClassification
    reranker = load("reranker", auto_class=st.CrossEncoder)
    torch.testing.assert_close(reranker.predict([TEXTS]), plain.predict([TEXTS]))


def test_a_sentence_model_never_loses_its_head_in_silence(tmp_path, monkeypatch):
    folder = saved(tmp_path / "model")
    (folder / "modules.json").write_text("[")
    with pytest.raises(overspill.FormatError, match=r"modules\.json.* is damaged"):
        overspill.load(folder)
    (folder / "modules.json").write_text(json.dumps([{}, {}]))
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(overspill.Error, match="pip install -U sentence-transformers"):
        overspill.load(folder)
    # As the commands load it.
    assert type(overspill.load(folder, auto_class=hf.PreTrainedModel)) is hf.LlamaForCausalLM


def test_the_whisper_example(tight):
    name = "openai/whisper-tiny"
    letters = {letter: i for i, letter in enumerate(string.ascii_letters + ".Ġ")}
    tokenizer = hf.WhisperTokenizer(letters, [])
    special = ["<|startoftranscript|>", "<|notimestamps|>"]
    tokenizer.add_special_tokens({"additional_special_tokens": special})
    hf.WhisperProcessor(hf.WhisperFeatureExtractor(chunk_length=1), tokenizer).save_pretrained(name)
    end, start = tokenizer.convert_tokens_to_ids(["<|endoftext|>", special[0]])
    settings = {"vocab_size": 64, "d_model": 48, "max_source_positions": 50, "init_std": 0.1}
    settings |= {"encoder_ffn_dim": 192, "decoder_ffn_dim": 192, "max_target_positions": 32}
    settings |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], end)
    config = hf.WhisperConfig(decoder_start_token_id=start, begin_suppress_tokens=None, **settings)
    hf.WhisperForConditionalGeneration(config).save_pretrained(name)
    plain, ours = run_both("Whisper", tight, hf.AutoModelForSpeechSeq2Seq.from_pretrained)
    assert ours["tokens"].equal(plain["tokens"])
    assert_trained_alike(plain, ours)


def test_an_encoder_of_small_and_large_matrices_streams(tmp_path):
    """Those that a layer holds must not split the room that its next one needs."""
    sizes = {"max_target_positions": 8}
    sizes |= dict.fromkeys(["pad_token_id", "bos_token_id", "decoder_start_token_id"], 0)
    config = hf.WhisperConfig(vocab_size=64, eos_token_id=0, max_source_positions=4, **sizes)
    (plain := hf.WhisperForConditionalGeneration(config).eval()).save_pretrained("whisper")
    inputs = {"input_features": torch.randn(1, 80, 8), "decoder_input_ids": torch.tensor([[1]])}
    for mebibytes in 48, 52, 60:
        model = overspill.load("whisper", device="cpu", ram=mebibytes << 20, disk=tmp_path)
        with torch.no_grad():
            for _ in range(2):
                torch.testing.assert_close(model(**inputs).logits, plain(**inputs).logits)
