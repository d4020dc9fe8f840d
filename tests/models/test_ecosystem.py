"""Hooks, wrappers, adapters and trainers act on a hybrid as they do on any model."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

from sdm_ops.transformers import use_fp8_linear

from ..processes import python
from .tiny import MEMORY, tiny, tokens

close = torch.testing.assert_close
EVERY_OPTION = dict(
    qk_norm=True, num_hidden_layers=2,
    memory=MEMORY | dict(query_batchnorm=True, normalize_readings=True, backprop_on_memory=False),
)  # fmt: skip


def generated(model, ids):
    options = dict(max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    result = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return result.sequences, torch.stack(result.logits, 1)


def by_hook(module):
    module.register_forward_hook(lambda module, inputs, y: 1.5 * y)


def by_pre_hook(module):
    module.register_forward_pre_hook(lambda module, inputs: (inputs[0] ** 2, *inputs[1:]))


def by_forward(module):
    module.forward = lambda *x, original=module.forward, **y: 1.5 * original(*x, **y)


def by_global_hook(module):
    def hook(called, inputs, y):
        return 1.5 * y if called is module else None

    return torch.nn.modules.module.register_module_forward_hook(hook)


@pytest.mark.parametrize("change", [by_hook, by_pre_hook, by_forward, by_global_hook])
def test_a_change_to_any_module_acts_in_generate_as_it_does_in_training(change):
    plain, ids = tiny(**EVERY_OPTION), tokens(1, 6)
    before = generated(plain, ids)[1]
    for name, _ in plain.model.layers.named_modules():
        if name:
            model = copy.deepcopy(plain)
            handle = change(model.model.layers.get_submodule(name))
            try:
                sequences, logits = generated(model, ids)
                expected = model(sequences[:, :-1], use_cache=False).logits[:, 5:]
            finally:
                if handle:
                    handle.remove()
            close(logits, expected.float(), msg=name)
            assert not torch.equal(logits, before), name


def test_layers_that_are_offloaded_generate(tmp_path):
    (model := tiny(torch.float32, **EVERY_OPTION)).save_pretrained(tmp_path)
    places = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu"}
    options = dict(device_map=places | {"lm_head": "cpu"}, offload_folder=tmp_path / "offload")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    close(generated(loaded, tokens(2, 6)), generated(model, tokens(2, 6)))


def test_layers_under_fsdp2_generate(monkeypatch):
    model, ids = tiny(torch.float32), tokens(2, 6)
    expected = generated(model, ids)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (1,)))
        close(generated(model, ids), expected)
    finally:
        dist.destroy_process_group()


def test_a_saved_folder_loads_where_nothing_has_imported_the_package(tmp_path):
    (model := tiny()).save_pretrained(tmp_path / "first")
    code = """if True:
        import sys, torch, transformers
        first, second = sys.argv[1] + "/first", sys.argv[1] + "/second"
        model = transformers.AutoModelForCausalLM.from_pretrained(first, trust_remote_code=True)
        model.save_pretrained(second)
        torch.save(model(torch.arange(9)[None]).logits.detach(), sys.argv[1] + "/logits.pt")
    """
    python("-c", code, tmp_path, HF_HUB_OFFLINE=1, HF_MODULES_CACHE=tmp_path / "modules")
    close(torch.load(tmp_path / "logits.pt"), model(torch.arange(9)[None]).logits)
    first, second = ({x.name for x in (tmp_path / name).iterdir()} for name in ("first", "second"))
    assert first == second


def test_lora_has_default_targets_and_trains_over_an_fp8_base():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny(torch.float32, **EVERY_OPTION), peft.LoraConfig(r=16)).train()
    assert not any("lora" in name for name in use_fp8_linear(model))
    frozen = {name: x.clone() for name, x in model.state_dict().items() if "_bn." in name}
    model(tokens(2, 9), labels=tokens(2, 9)).loss.backward()
    moved = {name.split(".")[-4] for name, x in model.named_parameters() if x.grad is not None}
    assert moved == {"qkv_proj", "Wq_read", "Wv_write", "Wo"}
    assert all(torch.equal(x, model.state_dict()[name]) for name, x in frozen.items())
    with pytest.raises(ValueError, match="merge an adapter"):
        model.merge_and_unload()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trl_trains_a_saved_folder(tmp_path, method):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from sdm_ops.hybrid.language_model import LanguageModel
    from sdm_ops.tools.demo.model import save, small_hybrid

    save(before := LanguageModel(small_hybrid(64, 8, 64, 4)), tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.eos_token = tokenizer.pad_token = "<0x00>"
    pair = dict(prompt="Two and two: ", chosen="four", rejected="three")
    examples = datasets.Dataset.from_list([pair if method == "DPO" else dict(text="abcabc")] * 8)
    options = dict(max_steps=2, learning_rate=1e-2, use_cpu=True, bf16=False, report_to="none")
    arguments = getattr(trl, f"{method}Config")(str(tmp_path / "out"), **options)
    trainer = getattr(trl, f"{method}Trainer")(
        str(tmp_path), args=arguments, train_dataset=examples, processing_class=tokenizer
    )
    assert trainer.train().training_loss > 0
    trained = trainer.model.model.layers[3].memory.Wv_write.weight
    assert not torch.equal(trained, before.model.layers[3].memory.Wv_write.weight)
