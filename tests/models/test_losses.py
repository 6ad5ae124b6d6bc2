"""optimize finds cross-entropies, heads and routers in their usual spellings, and leaves their near misses."""

import warnings

import numpy as np
import pytest

from tests.models import blocks
from tests.models.blocks import assert_close, counted_ops, is_paddle, random_tensor

pytestmark = pytest.mark.cpu
TOKENS, WIDTH, CLASSES = (2, 16), 8, 700


@pytest.fixture
def host(eager_framework, monkeypatch):
    if eager_framework.framework != "torch":
        blocks.fuse_at_any_size(eager_framework.api, monkeypatch)
    return eager_framework


def language_models(library):
    """Each name's forward, whether its loss is fused, and whether it can do without its logits."""
    nn, F, found = library.nn, library.nn.functional, {}

    def has(is_fused=True, drops_logits=True):
        return lambda forward: found.setdefault(forward.__name__, (forward, is_fused, drops_logits))

    @has()
    def flattened(self, x, labels=None):
        logits = self.head(x)
        loss = None
        if labels is not None:
            loss = F.cross_entropy(logits.reshape([-1, logits.shape[-1]]), labels.reshape([-1]))
        return loss, logits

    @has()
    def shifted_with_a_fresh_layer(self, x, labels=None):
        if labels is None:
            return None, self.head(x)
        targets = labels[..., 1:].clip(0, self.classes)
        logits = self.head(x)
        rows = logits[..., :-1, :].contiguous().reshape([-1, self.classes])
        criterion = nn.CrossEntropyLoss(ignore_index=3)
        loss = criterion(rows, targets.reshape([-1]))
        results = (logits,)
        return (loss,) + results  # noqa: RUF005

    @has()
    def capped_and_unreduced(self, x, labels=None):
        logits = (self.head(x) * 1.5 / self.cap).tanh() * self.cap
        return self.criterion(logits.reshape([-1, self.classes]), labels.reshape([-1])), logits

    @has(drops_logits=False)
    def logits_read_later(self, x, labels=None):
        logits = self.head(x)
        loss = F.cross_entropy(logits.reshape([-1, self.classes]), labels.reshape([-1]), reduction="sum")
        if x.ndim == 3:
            loss = loss + logits.mean()
        return loss, logits

    @has(drops_logits=False)
    def logits_read_through_a_tuple(self, x, labels=None):
        logits = self.head(x)
        results = F.cross_entropy(logits.reshape([-1, self.classes]), labels.reshape([-1])), logits
        return results[0] + results[1].mean(), logits

    @has(drops_logits=False)
    def two_different_caps(self, x, labels=None):
        logits = (self.head(x) / self.cap).tanh() * 3.0
        return F.cross_entropy(logits.reshape([-1, self.classes]), labels.reshape([-1])), logits

    @has(drops_logits=False)
    def some_of_the_classes(self, x, labels=None):
        logits = self.head(x)
        return F.cross_entropy(logits[..., :600].reshape([-1, 600]), labels.reshape([-1]).clip(-100, 599)), logits

    @has(is_fused=False, drops_logits=False)
    def weighted_classes(self, x, labels=None):
        logits = self.head(x)
        rows, targets = logits.reshape([-1, self.classes]), labels.reshape([-1])
        return F.cross_entropy(rows, targets, weight=self.head.bias.detach().abs()), logits

    @has(is_fused=False, drops_logits=False)
    def few_logits(self, x, labels=None):
        logits = self.head(x)
        return F.cross_entropy(logits[0, :, :7], labels[0] % 7), logits

    return found


LANGUAGE_MODELS = (
    *("flattened", "shifted_with_a_fresh_layer", "capped_and_unreduced", "logits_read_later"),
    *("logits_read_through_a_tuple", "two_different_caps", "some_of_the_classes", "weighted_classes", "few_logits"),
)


def pair(host, forward, **options):
    nn = blocks.layers_of(host.library)
    cls = type("Model", (nn.Module,), {"forward": forward})

    def make():
        parts = {"head": nn.Linear(WIDTH, CLASSES), "criterion": nn.CrossEntropyLoss(reduction="none")}
        return blocks.block(cls, **parts, classes=CLASSES, cap=2.0)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stock, model = blocks.twins(host.api, host.library, make)
        return stock, host.api.optimize(model, **options)


def outcome(host, model):
    labels = np.random.default_rng(0).integers(0, CLASSES, TOKENS)
    labels[0, 5:9], labels[1, 2] = -100, 3
    x = host.leaf(random_tensor(host.library, (*TOKENS, WIDTH)), True)
    with counted_ops(host.api) as counts:
        loss, logits = model(x, blocks.tensor(host.library, labels))
    gradients = host.grad([(loss * loss).sum()], [x, model.head.weight, model.head.bias], None)
    return [loss.detach(), *gradients], logits, counts


@pytest.mark.parametrize("keep_logits", [True, False])
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_loss(host, name, keep_logits):
    forward, is_fused, drops_logits = language_models(host.library)[name]
    stock, model = pair(host, forward, keep_logits=keep_logits)
    (want, stock_logits, _), (got, logits, counts) = outcome(host, stock), outcome(host, model)
    for own, wanted in zip(got, want, strict=True):
        assert (list(own.shape), own.dtype) == (list(wanted.shape), wanted.dtype)
        np.testing.assert_allclose(own.numpy(), wanted.numpy(), rtol=0, atol=1e-5 * np.abs(wanted.numpy()).max())
    assert counts["cross_entropy"] == is_fused
    if drops_logits and not keep_logits:
        assert logits is None
    else:
        assert_close(logits.detach(), stock_logits.detach())


def test_the_logits_come_back_in_evaluation_without_labels_under_a_hook_and_on_request(host):
    _, model = pair(host, language_models(host.library)["flattened"][0], keep_logits=False)
    assert model(random_tensor(host.library, (*TOKENS, WIDTH)))[1] is not None
    model.eval()
    assert outcome(host, model)[1] is not None
    model.train()
    assert outcome(host, model)[1] is None
    assert outcome(host, host.api.optimize(model))[1] is not None
    host.api.optimize(model, keep_logits=False)
    register = model.head.register_forward_post_hook if is_paddle(host.library) else model.head.register_forward_hook
    register(lambda *_: None)
    assert outcome(host, model)[1] is not None


def test_logits_that_must_be_kept_are_warned_of(host):
    _, model = pair(host, language_models(host.library)["logits_read_later"][0])
    with pytest.warns(UserWarning, match="keeps the logits"):
        host.api.optimize(model, keep_logits=False)


def test_logits_that_are_dropped_are_not_warned_of(host):
    _, model = pair(host, language_models(host.library)["flattened"][0])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*keeps the logits")
        host.api.optimize(model, keep_logits=False)


def routers(library):
    """Each name's forward, and whether it is fused."""
    F, found = library.nn.functional, {}

    def has(is_fused=True):
        return lambda forward: found.setdefault(forward.__name__, (forward, is_fused))

    @has()
    def normalised(self, x):
        weights, ids = library.topk(F.softmax(self.gate(x), -1), self.k, -1)
        return weights / weights.sum(-1, keepdim=True) * 2.5, ids

    @has()
    def softmax_of_the_best(self, x):
        best, ids = self.gate(x).topk(self.k, -1)
        return F.softmax(best, 1), ids

    @has(is_fused=False)
    def across_the_tokens(self, x):
        weights, ids = library.topk(F.softmax(self.gate(x), 0), self.k, -1)
        return weights / weights.sum(-1, keepdim=True), ids

    @has(is_fused=False)
    def the_smallest(self, x):
        weights, ids = library.topk(F.softmax(self.gate(x), -1), self.k, -1, largest=False)
        return weights / weights.sum(-1, keepdim=True), ids

    @has(is_fused=False)
    def scores_read_later(self, x):
        scores = F.softmax(self.gate(x), -1)
        weights, ids = library.topk(scores, self.k, -1)
        return weights / weights.sum(-1, keepdim=True) + scores.square().mean(), ids

    return found


@pytest.mark.parametrize(
    "name", ["normalised", "softmax_of_the_best", "across_the_tokens", "the_smallest", "scores_read_later"]
)
def test_a_router(host, name):
    nn, (forward, is_fused) = blocks.layers_of(host.library), routers(host.library)[name]
    cls = type("Router", (nn.Module,), {"forward": forward})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stock, model = blocks.twins(host.api, host.library, lambda: blocks.block(cls, gate=nn.Linear(WIDTH, 16), k=3))

    def results(model):
        weights, ids = model(random_tensor(host.library, (20, WIDTH)))
        return weights.detach(), ids, *host.grad([(weights * weights).sum()], [model.gate.weight], None)

    with counted_ops(host.api) as counts:
        for got, want in zip(results(model), results(stock), strict=True):
            assert got.dtype == want.dtype
            assert_close(got, want)
    assert counts["moe_route"] == is_fused
