"""Mask R-CNN (He, Gkioxari, Dollár and Girshick, 2017), assembled from its parts."""

import mlx.core as mx
import mlx.nn as nn

import workbench as wb
from workbench.recipes.mask_rcnn import losses
from workbench.recipes.mask_rcnn.anchors import Anchors
from workbench.recipes.mask_rcnn.backbone import Backbone
from workbench.recipes.mask_rcnn.boxes import mirrored
from workbench.recipes.mask_rcnn.config import SMALL, Config
from workbench.recipes.mask_rcnn.detections import Detections, Paste, rescored, without_doubles
from workbench.recipes.mask_rcnn.heads import BOX_BINS, MASK_BINS, MASK_SIDE, BoxHead, MaskHead
from workbench.recipes.mask_rcnn.proposals import Proposals
from workbench.recipes.mask_rcnn.pyramid import Pyramid
from workbench.recipes.mask_rcnn.roi_align import ROIAlign
from workbench.recipes.mask_rcnn.rpn import RegionProposalNetwork
from workbench.recipes.mask_rcnn.targets import (
    BACKGROUND,
    MaskTargets,
    anchor_sampler,
    roi_sampler,
)


class MaskRCNN(nn.Module):
    """Finds objects of `classes` kinds. No shape depends on the data, so a step compiles whole."""

    def __init__(self, classes: int, config: Config = SMALL):
        super().__init__()
        self.config = config
        self.backbone = Backbone(config)
        self.pyramid = Pyramid(config)
        self.anchors = Anchors(config)
        self.rpn = RegionProposalNetwork(config)
        self.anchor_targets = anchor_sampler(config)
        self.proposals = Proposals(config)
        self.roi_targets = roi_sampler(config)
        self.box_align = ROIAlign(config, BOX_BINS)
        self.box_head = BoxHead(config, classes)
        self.mask_targets = MaskTargets(MASK_SIDE)
        self.mask_align = ROIAlign(config, MASK_BINS)
        self.mask_head = MaskHead(config, classes)
        self.detections = Detections(config)
        self.paste = Paste()

    def __call__(self, images: mx.array) -> dict[str, mx.array]:
        """The objects in each image, best first, padded with rows whose label is 0.

        Returns:
            "boxes", "scores", "labels", "masks" as large as the image, and "box_masks", the
            probabilities within each box from which those were pasted.
        """
        levels, side = self._features(images), images.shape[1]
        regions = self.proposals(self.anchors(levels), *self.rpn(levels), side)
        logits, deltas = self.box_head(self.box_align(levels, regions))
        if self.config.both_ways:
            mirror = self._features(images[:, :, ::-1])
            other_logits, other_deltas = self.box_head(
                self.box_align(mirror, mirrored(regions, side))
            )
            logits = (logits + other_logits) / 2
            deltas = (deltas + other_deltas * mx.array([-1, 1, 1, 1])) / 2
        boxes, scores, labels = self.detections(regions, logits, deltas, side)
        logits = self.mask_head(self.mask_align(levels, boxes), labels)
        if self.config.both_ways:
            other_logits = self.mask_head(self.mask_align(mirror, mirrored(boxes, side)), labels)
            logits = (logits + other_logits[..., ::-1]) / 2
        found = {
            "boxes": boxes,
            "scores": scores,
            "labels": labels,
            "box_masks": mx.sigmoid(logits),
        }
        if self.config.mask_scoring:
            found = rescored(found)
        found["masks"] = self.paste(found["box_masks"], found["boxes"], side, side)
        return without_doubles(found) if self.config.mask_suppression else found

    def losses(
        self, images: mx.array, boxes: mx.array, labels: mx.array, masks: mx.array
    ) -> dict[str, mx.array]:
        """The five terms of the objective.

        Args:
            images: (images, size, size, 3), from 0 to 255.
            boxes: (images, objects, 4).
            labels: (images, objects): a class from 1, 0 for padding, or -1 for a crowd.
            masks: (images, objects, side, side), each stretched over its box.
        """
        levels = self._features(images)
        anchors, (logits, deltas) = self.anchors(levels), self.rpn(levels)
        terms = losses.proposal_losses(logits, deltas, self.anchor_targets(anchors, boxes, labels))

        # The true boxes join the proposals, so that the heads have objects from the first step.
        true_boxes = boxes * (labels > BACKGROUND)[..., None]
        proposals = self.proposals(anchors, logits, deltas, images.shape[1])
        regions = mx.concatenate([proposals, true_boxes], 1)
        targets = self.roi_targets(regions, boxes, labels)
        terms |= losses.box_losses(*self.box_head(self.box_align(levels, targets.boxes)), targets)

        regions, matches, classes = (
            values[:, : self.config.mask_samples]
            for values in (targets.boxes, targets.matches, targets.labels)
        )
        logits = self.mask_head(self.mask_align(levels, regions), classes)
        wanted = self.mask_targets(regions, matches, boxes, masks)
        return terms | {
            "rpn_box": self.config.rpn_box_weight * terms["rpn_box"],
            "mask": self.config.mask_weight * losses.mask_loss(logits, wanted, classes),
        }

    def _features(self, images: mx.array) -> list[mx.array]:
        size, window = self.config.image_size, self.config.window
        if images.shape[1:] not in [(size, size, 3), (window, window, 3)]:
            raise wb.DataError(
                f"The images have shape {images.shape}, and this model takes (N, {size}, {size}, "
                "3). mask_rcnn.detect scales images of any size to fit."
            )
        return self.pyramid(self.backbone(images))
