"""The ResNet-18 backbone against NumPy, and with WORKBENCH_TEST_HUB=1 on the published weights."""

import os
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import workbench as wb
from tests.recipes.mask_rcnn import references
from workbench.recipes import mask_rcnn
from workbench.recipes.mask_rcnn import pretrained
from workbench.recipes.mask_rcnn.backbone import Backbone

NARROW = replace(mask_rcnn.LARGE, widths=(4, 6, 8, 10), channels=4, hidden=4)
IMAGES = np.random.default_rng(0).integers(0, 256, (2, 64, 96, 3), np.uint8)


def random_weights():
    rng, weights = np.random.default_rng(0), {"fc.weight": np.ones((3, 10))}

    def add(conv, norm, outputs, inputs, size):
        weights[f"{conv}.weight"] = rng.normal(0, 0.2, (outputs, inputs, size, size))
        weights[f"{norm}.num_batches_tracked"] = np.ones(())
        for name in ("weight", "bias", "running_mean", "running_var"):
            weights[f"{norm}.{name}"] = rng.uniform(0.5, 1.5, outputs)

    add("conv1", "bn1", 4, 3, 7)
    inputs = 4
    for stage, width in enumerate(NARROW.widths, 1):
        for name in (f"layer{stage}.0", f"layer{stage}.1"):
            add(f"{name}.conv1", f"{name}.bn1", width, inputs, 3)
            add(f"{name}.conv2", f"{name}.bn2", width, width, 3)
            if inputs != width:
                add(f"{name}.downsample.0", f"{name}.downsample.1", width, inputs, 1)
            inputs = width
    return {name: value.astype(np.float32) for name, value in weights.items()}


def saved(weights, folder):
    path = folder / "model.safetensors"
    mx.save_safetensors(str(path), {name: mx.array(value) for name, value in weights.items()})
    return path


def assert_same_stages(backbone, expected):
    for ours, theirs in zip(backbone(mx.array(IMAGES)), expected, strict=True):
        assert theirs.std() > 0.01
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * abs(theirs).max())


def test_the_loaded_backbone_is_resnet18_even_while_training(tmp_path):
    weights = random_weights()
    trainer = mask_rcnn.make_trainer(
        2, NARROW, steps=1, weights=saved(weights, tmp_path), runs_dir=None
    )
    backbone = trainer.model.backbone
    assert backbone.training
    assert_same_stages(backbone, references.resnet18(weights, IMAGES))
    assert backbone.stem.conv.trainable_parameters()
    assert not backbone.stem.norm.trainable_parameters()


@pytest.mark.parametrize("fault", ["missing file", "not weights", "missing layer", "other shape"])
def test_the_wrong_file_is_named(tmp_path, fault):
    weights = random_weights()
    if fault == "missing layer":
        del weights["layer3.1.conv2.weight"]
    if fault == "other shape":
        weights["conv1.weight"] = weights["conv1.weight"][:, :, :3, :3]
    path = saved(weights, tmp_path)
    if fault == "missing file":
        path.unlink()
    if fault == "not weights":
        path.write_text("<html>Sign in</html>")
    with pytest.raises(wb.DataError, match=r"model\.safetensors does not hold the weights"):
        pretrained.load_resnet18(Backbone(NARROW), path)


@pytest.mark.skipif(os.environ.get("WORKBENCH_TEST_HUB") != "1", reason="it downloads 47 MB")
def test_the_published_weights_against_numpy_and_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    path, backbone = pretrained.download(), Backbone(mask_rcnn.LARGE)
    pretrained.load_resnet18(backbone, path)
    weights = {name: np.array(value) for name, value in mx.load(str(path)).items()}
    assert_same_stages(backbone, references.resnet18(weights, IMAGES))

    settings = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    theirs = transformers.ResNetModel(transformers.ResNetConfig(**settings)).eval()
    layers = [(theirs.embedder.embedder, "conv1", "bn1")]
    for stage, block in np.ndindex(4, 2):
        module, name = theirs.encoder.stages[stage].layers[block], f"layer{stage + 1}.{block}"
        layers += [(module.layer[n - 1], f"{name}.conv{n}", f"{name}.bn{n}") for n in (1, 2)]
        if stage and not block:
            layers += [(module.shortcut, f"{name}.downsample.0", f"{name}.downsample.1")]
    for layer, conv, norm in layers:
        for part, name in [(layer.convolution, conv), (layer.normalization, norm)]:
            keys = part.state_dict()
            part.load_state_dict({key: torch.tensor(weights[f"{name}.{key}"]) for key in keys})
    x = (IMAGES / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    with torch.no_grad():
        output = theirs(torch.tensor(x).float().permute(0, 3, 1, 2), output_hidden_states=True)
    assert_same_stages(backbone, [x.permute(0, 2, 3, 1).numpy() for x in output.hidden_states[1:]])
