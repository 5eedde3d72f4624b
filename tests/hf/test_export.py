"""An exported folder loads with `from_pretrained`, and gives the trained model's outputs."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import treadle

from tests.support import hugging_face as tiny
from tests.support.commands import Commands
from tests.support.compare import contents

cli = Commands()


@torch.no_grad()
def logits(model):
    batch = tiny.collate(tiny.pairs(), joined=not model.config.is_encoder_decoder)
    return model.eval()(**batch).logits


def loaded(folder, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def files(folder):
    return {path.name: content for path, content in contents(folder).items()}


def mixtral():
    """The Hub's files have its experts apart, and the model has them fused."""
    config = transformers.MixtralConfig(
        num_local_experts=2, **tiny.TOKENS, **tiny.SIZES, **tiny.HEADS
    )
    return transformers.MixtralForCausalLM(config)


def resized():
    model = tiny.gpt2()
    model.resize_token_embeddings(30, mean_resizing=False)
    return model


@pytest.mark.parametrize("make", [tiny.t5, mixtral, resized])
def test_the_method_and_the_command_write_the_same_folder_of_the_averaged_model(make, tmp_path):
    model, tokenizer = make(), tiny.tokenizer()
    tokenizer.init_kwargs["use_auth_token"] = "a password"
    run = tiny.run_of(model, tmp_path / "run", ema=0.5, tokenizer=tokenizer)
    model.generation_config.num_beams, tokenizer.padding_side = 3, "left"
    tokenizer.add_tokens(["new"])
    run.fit(steps=2)
    run.export(tmp_path / "a")
    cli("export", tmp_path / "run", "-o", tmp_path / "v1.5")
    assert files(tmp_path / "a") == files(tmp_path / "v1.5")
    assert b"a password" not in b"".join(files(tmp_path / "a").values())

    back = loaded(tmp_path / "a", type(model))
    with run.averaged_weights():
        torch.testing.assert_close(logits(back), logits(model))
    assert len([*back.parameters()]) == len([*model.parameters()])
    assert back.generation_config.num_beams == 3
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "a")("a new").input_ids == [4, 24]


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [4, 5], "use_dora": True},
    ],
)
def test_an_adapter_loads_with_its_base_from_the_folder_and_alone_with_peft(config, tmp_path):
    tiny.llama().save_pretrained(tmp_path / "base")
    base = loaded(tmp_path / "base")
    base.resize_token_embeddings(30, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **config))
    tiny.run_of(torch.compile(model, backend="eager", disable=True), tmp_path / "run").fit(steps=2)
    cli("export", tmp_path / "run", "-o", tmp_path / "out")

    fresh = loaded(tmp_path / "base")
    fresh.resize_token_embeddings(30, mean_resizing=False)
    alone = peft.PeftModel.from_pretrained(fresh, tmp_path / "out")
    torch.testing.assert_close(logits(alone), logits(model))
    whole = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(logits(whole), logits(model))


def test_weights_have_the_names_that_save_pretrained_gives_them(tmp_path):
    config = transformers.GPTNeoXConfig(num_attention_heads=2, **tiny.TOKENS, **tiny.SIZES)
    (model := transformers.GPTNeoXForCausalLM(config)).save_pretrained(tmp_path / "theirs")
    tiny.run_of(model).export(tmp_path / "ours")
    both = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs"))
    torch.testing.assert_close(*both)


def test_an_adapter_whose_start_changes_the_base_does_not_change_it_twice(tmp_path):
    tiny.llama().save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights="pissa")
    tiny.run_of(model := peft.get_peft_model(loaded(tmp_path / "base"), config)).export(
        tmp_path / "a"
    )
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "a")
    torch.testing.assert_close(logits(back), logits(model), rtol=1e-3, atol=1e-3)


def test_a_prompt_is_exported_unless_a_network_computes_it(tmp_path):
    options = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
    model = peft.get_peft_model(tiny.llama(), peft.PromptTuningConfig(**options))
    run = tiny.run_of(model)
    run.fit(steps=1)
    run.export(tmp_path / "a")
    back = peft.PeftModel.from_pretrained(tiny.llama(), tmp_path / "a")
    torch.testing.assert_close(logits(back), logits(model))

    config = peft.PromptEncoderConfig(encoder_hidden_size=4, **options)
    run = tiny.run_of(peft.get_peft_model(tiny.llama(), config))
    with pytest.raises(treadle.UsageError, match="PEFT computes .*save_pretrained"):
        run.export(tmp_path / "b")


def test_the_best_weights_are_exported_from_a_store_too(tmp_path):
    model, directory = tiny.llama(), f"memory://{tmp_path.name}/run"
    run = tiny.run_of(model, directory)
    assert run.fit(epochs=2, best=treadle.maximize("valid/loss")).best.step == 2
    run.export(tmp_path / "a", best=True)
    cli("export", directory, "-o", tmp_path / "b", "--best")
    with run.best_weights():
        run.export(tmp_path / "c")
        torch.testing.assert_close(logits(loaded(tmp_path / "a")), logits(model))
    assert files(tmp_path / "a") == files(tmp_path / "b") == files(tmp_path / "c")


def test_only_an_untouched_export_is_replaced_and_a_failure_leaves_it_whole(tmp_path, monkeypatch):
    run, out = tiny.run_of(tiny.llama(), tmp_path / "run"), tmp_path / "out"
    run.export(out)
    first = files(out)
    run.fit(steps=1)
    with monkeypatch.context() as patch, pytest.raises(treadle.StorageError, match="No space"):
        patch.setattr("safetensors.serialize_file", disk_is_full)
        run.export(out)
    assert files(out) == first
    run.export(out)
    assert files(out)["model.safetensors"] != first["model.safetensors"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "run"]

    (out / "config.json").write_text(json.dumps({"mine": True}))
    before = contents(tmp_path)
    for path, text in [
        (out, "config.json, which has changed"),
        (out / "config.json", "must end in .safetensors"),
        (tmp_path / "run", "which Treadle did not write"),
        (tmp_path / "run/checkpoints/model", "a run's own files"),
    ]:
        with pytest.raises(treadle.UsageError, match=text):
            run.export(path)
    assert contents(tmp_path) == before


def disk_is_full(*arguments, **options):
    raise OSError(28, "No space left on device")


def test_sharded_models_generate_each_text_once_and_are_exported_whole(launch, tmp_path):
    models = {"t5": tiny.t5(), "llama": tiny.llama()}
    expected = [[tiny.texts_one_by_one(model), tiny.answers()] for model in models.values()]
    assert [json.loads(output) for output in launch.job(2, "sharded.py")] == [expected] * 2
    for name, model in models.items():
        cli("export", tmp_path / name, "-o", out := tmp_path / f"{name}-stored")
        assert files(out) == files(tmp_path / f"{name}-now") == files(tmp_path / f"{name}-best")
        # A step of AdamW moves a weight by its rate, and decays it a little.
        back = loaded(out, type(model)).state_dict()
        torch.testing.assert_close(back, model.state_dict(), rtol=0.002, atol=0.011)
