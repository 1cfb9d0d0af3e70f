"""What the name of a figure says about it."""

import re

_MONITOR = re.compile(r"(.*/)?(grad_norm|learning_rate(_\d+)?)")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_FALLING = re.compile(
    r"loss(es)?|err(or)?s?|r?ms[el]|mae|s?mape|perplexity|ppl|nll|[wc]er|fid|kl|bce|dist(ance)?"
)
_RISING = re.compile(
    r".*accuracy.*|acc|(roc|pr)?auc|auroc|auprc|precision|recall|m?iou|m?ap|dice|bleu|rouge|psnr|"
    r"ssim|mcc|ndcg|mrr|reward|f(score|measure|beta)|rsquared"
)
_RISING_WITH_A_DIGIT = re.compile(r"(?<![a-z])(f1|r\^?2|r²|r[_ -]squared)(?!\d)")


def is_monitor(name: str) -> bool:
    """Whether a step value describes the optimizer's work rather than the model's quality."""
    return bool(_MONITOR.fullmatch(name))


def mode_of(name: str) -> str | None:
    """Gives "max" if a figure of this name is better when higher, "min" if lower, else `None`.

    It goes by whole words, so "gap" is no "AP". A word such as "loss" decides, as in "loss_iou".
    """
    for part in reversed(name.split("/")):  # The first may be a layer's path, so it counts last.
        spaced = _HUMP.sub(" ", part).lower()
        words = re.findall("[a-z]+", f"{spaced} {part.lower()}")
        if any(map(_FALLING.fullmatch, words)):
            return "min"
        if any(map(_RISING.fullmatch, words)) or _RISING_WITH_A_DIGIT.search(spaced):
            return "max"
    return None
