"""A backbone's features are those that its makers meant. The networks are tiny and untrained."""

import json

import numpy as np
import pytest
import torch
import transformers as hub
from PIL import Image
from sentence_transformers import SentenceTransformer

import wmmd
from wmmd._estimators.migrations import PooledImageFeaturiser
from wmmd._inputs.backbones import load_backbone, to_pixels
from wmmd._inputs.encoders import encoder_featuriser

pytestmark = pytest.mark.usefixtures("brief")
SIDE = {"height": 64, "width": 64}
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 32}
VISION = SMALL | {"image_size": 64, "patch_size": 16}
RNG = np.random.default_rng(0)
PICTURES = [Image.fromarray(RNG.integers(256, size=(4, 4, 3), dtype=np.uint8)) for _ in range(60)]
PICTURES = [picture.resize((64, 64)) for picture in PICTURES]
Y, AUX = np.arange(60) % 2, np.arange(60) // 2 % 2


def pooled(model, pixels):
    return model(pixel_values=pixels).pooler_output


def unmasked(model, pixels):
    model.config.mask_ratio = 0.0
    return model(pixel_values=pixels).last_hidden_state[:, 0]


def image_tower(model, pixels):
    return model.get_image_features(pixel_values=pixels).pooler_output


def mean_over(*axes):
    return lambda model, pixels: model(pixel_values=pixels).last_hidden_state.mean(axes)


# The configuration, its settings, the processor, and the features as the makers get them.
KINDS = {
    "ViTMAE": (VISION | {"initializer_range": 0.1}, "ViT", unmasked),
    "EfficientNet": (
        {"width_coefficient": 0.25, "depth_coefficient": 0.1, "hidden_dim": 320},
        "EfficientNet",
        pooled,
    ),
    "MobileViT": ({"image_size": 64, "hidden_sizes": [16, 16, 16]}, "MobileViT", pooled),
    "Segformer": ({"depths": [1] * 4}, "Segformer", mean_over(2, 3)),
    "IJepa": (VISION, "ViT", mean_over(1)),
    "CLIP": ({"vision_config": VISION, "text_config": SMALL}, "CLIP", image_tower),
    "Siglip": ({"vision_config": VISION, "text_config": SMALL}, "Siglip", image_tower),
}


def saved(kind, folder):
    settings, processor, _ = KINDS[kind]
    processor = getattr(hub, f"{processor}ImageProcessor")(size=SIDE, crop_size=SIDE)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = hub.AutoModel.from_config(getattr(hub, f"{kind}Config")(**settings))
        for layer in model.modules():  # or an untrained network's features die out
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.reset_parameters()
                layer.momentum = 1.0
        if kind in ("EfficientNet", "MobileViT"):
            model.train()(**processor(PICTURES, return_tensors="pt"))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.eval(), processor


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.grid(4)
def test_features_are_the_makers(kind, tmp_path):
    model, processor = saved(kind, tmp_path)
    with torch.no_grad():
        expected = KINDS[kind][2](model, processor(PICTURES[:4], return_tensors="pt").pixel_values)
    assert (expected[0] - expected[1]).norm() > 0.01 * expected[0].norm()
    for source in (str(tmp_path), hub.AutoModel.from_pretrained(tmp_path)):
        encoder = encoder_featuriser(source, PICTURES)
        found = encoder.transform(PICTURES[:4])
        assert (found - expected).norm() < 1e-3 * expected.norm()
        assert torch.equal(found, encoder.transform(PICTURES[:4]))


@pytest.mark.filterwarnings("ignore:This model's backbone")
@pytest.mark.parametrize("kind", ["ViTMAE", "EfficientNet", "MobileViT", "Segformer", "IJepa"])
def test_a_mended_backbone_has_another_key_in_the_cache(kind, tmp_path):
    saved(kind, tmp_path)
    if kind == "MobileViT":  # which the older recipe could load only with these
        hub.MobileViTImageProcessor(
            size=SIDE, crop_size=SIDE, image_mean=[0.0] * 3, image_std=[1.0] * 3
        ).save_pretrained(tmp_path)
    old = PooledImageFeaturiser(str(tmp_path)).backbone
    assert old.fingerprint != load_backbone(str(tmp_path)).fingerprint


def test_dinov2_is_as_it_was():
    old = PooledImageFeaturiser("facebook/dinov2-small", size=56).backbone
    new, pixels = load_backbone("facebook/dinov2-small", 56), to_pixels(PICTURES[:2], 56)
    assert new.fingerprint == old.fingerprint and torch.equal(new.embed(pixels), old.embed(pixels))


def test_a_model_of_format_2_keeps_its_recipe(tmp_path):
    saved("EfficientNet", tmp_path / "net")
    encoder = PooledImageFeaturiser(str(tmp_path / "net"))
    model = wmmd.InvariantClassifier("plain", encoder=encoder).fit(PICTURES, Y, AUX)
    model.save(tmp_path / "model")
    about = json.loads((tmp_path / "model/model.json").read_text())
    for key in ("recipe", "preparation", "columns"):
        del about["source"][key]
    (tmp_path / "model/model.json").write_text(json.dumps(about | {"version": 2}))
    found = wmmd.load(tmp_path / "model").predict_proba(PICTURES)
    np.testing.assert_array_equal(found, model.predict_proba(PICTURES))


def test_clip_takes_paths_and_can_be_fine_tuned(tmp_path):
    saved("CLIP", tmp_path / "net")
    paths = [str(tmp_path / f"{k}.png") for k in range(60)]
    for picture, path in zip(PICTURES, paths, strict=True):
        picture.save(path)
    model = wmmd.InvariantClassifier("plain", encoder=tmp_path / "net", finetune=True, epochs=1)
    model.fit(paths, Y, AUX).save(tmp_path / "model")
    found = wmmd.load(tmp_path / "model").predict_proba(PICTURES)
    np.testing.assert_allclose(found, model.predict_proba(paths), atol=1e-5)


def test_a_module_that_is_random_in_eval_is_refused():
    class Noisy(torch.nn.Module):
        def forward(self, pixels):
            return torch.nn.functional.dropout(pixels)

    with pytest.raises(ValueError, match="Noisy.*other features each time"):
        wmmd.InvariantClassifier(encoder=Noisy(), image_size=8).fit(PICTURES, Y, AUX)


@pytest.mark.parametrize("include_prompt, dimensions", [(False, None), (True, 32), (False, 32)])
@pytest.mark.grid(1)
def test_text_is_fine_tuned_as_it_is_predicted(include_prompt, dimensions):
    prompt = {"prompts": {"q": "a note from the clinic: "}, "default_prompt_name": "q"}
    name = "sentence-transformers/all-MiniLM-L6-v2"
    module = SentenceTransformer(name, device="cpu", truncate_dim=dimensions, **prompt)
    module[1].include_prompt = include_prompt
    texts = ["a cough", "wheezing all through the night"]
    encoder = encoder_featuriser(module, texts)
    tuned = encoder.network.eval()(encoder.raw(texts))
    assert tuned.shape == (2, dimensions or 384)
    torch.testing.assert_close(tuned.cpu(), encoder.transform(texts), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("name", "size"), [("resnet18", 32), ("test_vit", 32), ("test_vit", None)])
def test_a_timm_checkpoint_in_a_folder(tmp_path, monkeypatch, name, size):
    import timm

    monkeypatch.chdir(tmp_path)
    folder, network = f"timm/{name}", timm.create_model(name).eval()
    timm.models._hub.save_for_hf(network, folder, safe_serialization="both")
    model = wmmd.InvariantClassifier("plain", encoder=folder, image_size=size).fit(PICTURES, Y)
    assert torch.equal(
        *(
            own.state_dict()[[*network.state_dict()][-3]]
            for own in (network, model.featuriser_.network.network)
        )
    )
    model.save("model")
    assert (wmmd.load("model").predict(PICTURES) == model.predict(PICTURES)).all()
    (tmp_path / folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="pickled weights are not loaded"):
        model.fit(PICTURES, Y)
