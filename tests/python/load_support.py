"""Folders to load, and comparing `load` with `from_pretrained`."""

import json

import torch
import transformers

import overspill
from support import assert_identical_weights, llama

CAUSAL = transformers.AutoModelForCausalLM


def saved(folder, seed=0, **options):
    torch.manual_seed(seed)
    llama(layers=2, tied=False).save_pretrained(folder, **options)
    return folder


def edit(path, **changes):
    """Of a JSON file. None removes a key."""
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in fields.items() if changes.get(k, 0) is not None}))


def save_adapter(folder, base, config=None, seed=0, auto_class=CAUSAL):
    """Trained, as far as that no weight of it is still its first value."""
    import peft

    torch.manual_seed(seed)
    adapted = peft.get_peft_model(auto_class.from_pretrained(base), config or peft.LoraConfig(r=2))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return folder


def with_own_code(folder, factor, reference="own.Own"):
    (folder / "own.py").write_text(
        "import transformers\n"
        "class Own(transformers.LlamaForCausalLM):\n"
        f"    def forward(self, ids): return super().forward(ids * {factor})\n"
    )
    auto_map = {"AutoModelForCausalLM": reference}
    edit(folder / "config.json", auto_map=auto_map, architectures=["Own"])
    return folder


def assert_same_model(model, plain):
    plain.to(model.device)
    assert (type(model).__name__, model.training) == (type(plain).__name__, plain.training)
    assert model.config.to_dict() == plain.config.to_dict()
    assert model.config._attn_implementation == plain.config._attn_implementation
    if plain.can_generate():
        assert model.generation_config.to_dict() == plain.generation_config.to_dict()
    assert_identical_weights(model, plain)
    trained = [{n: p.requires_grad for n, p in m.named_parameters()} for m in (model, plain)]
    assert trained[0] == trained[1]
    tokens = torch.arange(8, device=model.device)[None]
    torch.testing.assert_close(model(tokens)[0], plain(tokens)[0])


def assert_loads_alike(source, budgets=None, auto_class=None, **arguments):
    """`load` goes first, so that it has to download whatever it needs."""
    budgets = budgets or {"device": "cpu"}
    torch.manual_seed(0)
    model = overspill.load(source, auto_class=auto_class, **budgets, **arguments)
    torch.manual_seed(0)
    # A GPU's kernels are chosen only for a model that is loaded onto it.
    place = {"device_map": "cuda"} if budgets["device"] == "cuda" else {}
    assert_same_model(model, (auto_class or CAUSAL).from_pretrained(source, **place, **arguments))
    return model
