"""The tiny targets and their heads in NumPy, with no cache: each answer is worked out from the whole text."""

import numpy as np

from tests.support.tiny_heads import BLOCK_SIZE, LAYERS, MASK, WIDTH, WINDOW


def norm(x, weights=1):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weights


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return x * sigmoid(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def delayed(rows, places):
    return np.concatenate([np.zeros((places, rows.shape[1])), rows])[: len(rows)]


class Layer:
    """One block of a file. Rows are tokens, and attention's tensors are by token, head and element."""

    def __init__(self, file, index):
        prefix = f"blk.{index}."
        self.weights = {name.removeprefix(prefix): file[name] for name in file.tensors if name.startswith(prefix)}
        self.architecture = file.architecture
        self.is_gemma = file.architecture.startswith("gemma")
        self.has_a_window = "attention.sliding_window" in file.settings and index % 2 == 0
        self.head_size = 64 if self.has_a_window else file.settings["attention.key_length"]
        self.divisors = file["rope_freqs"] if self.is_gemma and not self.has_a_window else 1

    def times(self, name, x):
        return x @ self.weights[name].T

    def norm(self, name, x):
        return norm(x, self.weights[name]) if name in self.weights else x

    def heads(self, x):
        return x.reshape(len(x), -1, self.head_size)

    def rotated(self, x, positions):
        half = self.head_size // (4 if self.architecture == "step35" and not self.has_a_window else 2)
        first = np.s_[..., :half]
        second = np.s_[..., half : 2 * half]
        if self.architecture in ("llama", "eagle3"):
            first = np.s_[..., ::2]
            second = np.s_[..., 1::2]
        angles = positions[:, None, None] * 1e4 ** (-np.arange(half) / half) / self.divisors
        pairs = (x[first] + 1j * x[second]) * np.exp(1j * angles)
        result = x.copy()
        result[first] = pairs.real
        result[second] = pairs.imag
        return result

    def cache(self, x):
        """The keys and values of positions 0 and up."""
        keys = self.rotated(self.norm("attn_k_norm", self.heads(self.times("attn_k", x))), np.arange(len(x)))
        values = self.heads(self.times("attn_v", x))
        return keys, norm(values) if self.is_gemma else values

    def attend(self, x, positions, cache, *, is_causal=True):
        queries = self.heads(self.times("attn_q", x))
        gates = 1
        if self.architecture == "qwen35":
            gates = sigmoid(queries[:, 1::2])
            queries = queries[:, ::2]
        queries = self.rotated(self.norm("attn_q_norm", queries), positions)
        keys, values = (np.repeat(part, 2, axis=1) for part in cache)
        scores = queries.transpose(1, 0, 2) @ keys.transpose(1, 2, 0) / (1 if self.is_gemma else self.head_size**0.5)
        distances = positions[:, None] - np.arange(len(keys))
        scores[:, ((distances < 0) & is_causal) | ((distances >= WINDOW) & self.has_a_window)] = -np.inf
        mixed = (softmax(scores) @ values.transpose(1, 0, 2)).transpose(1, 0, 2) * gates
        return self.times("attn_output", mixed.reshape(len(x), -1))

    def delta_rule(self, x):
        inputs = self.times("attn_qkv", x)
        taps = self.weights["ssm_conv1d"].T[::-1]
        mixed = silu(sum(delayed(inputs, back) * tap for back, tap in enumerate(taps))).reshape(len(x), 8, 32)
        queries = np.tile(unit(mixed[:, :2]), (2, 1))
        keys = np.tile(unit(mixed[:, 2:4]), (2, 1))
        rates = sigmoid(self.times("ssm_beta", x))
        gates = np.logaddexp(0, self.times("ssm_alpha", x) + self.weights["ssm_dt.bias"]) * self.weights["ssm_a"]
        outputs, _ = delta_rule(queries, keys, mixed[:, 4:], gates, rates, np.zeros((4, 32, 32)))
        gated = self.norm("ssm_norm", outputs).reshape(len(x), -1) * silu(self.times("attn_gate", x))
        return self.times("ssm_out", gated)

    def feed_forward(self, x):
        gates = (gelu if self.is_gemma else silu)(self.times("ffn_gate", x))
        return self.times("ffn_down", gates * self.times("ffn_up", x))

    def run(self, x, cache=None, positions=None):
        """`cache` is another layer's, for one that has no keys of its own."""
        inputs = self.norm("attn_norm", x)
        if "ssm_a" in self.weights:
            mixed = self.delta_rule(inputs)
        else:
            mixed = self.attend(
                inputs, np.arange(len(x)) if positions is None else positions, cache or self.cache(inputs)
            )
        if not self.is_gemma:
            x = x + mixed
            return x + self.feed_forward(
                self.norm("ffn_norm" if "ffn_norm" in self.weights else "post_attention_norm", x)
            )
        x = x + self.norm("post_attention_norm", mixed)
        x = x + self.norm("post_ffw_norm", self.feed_forward(self.norm("ffn_norm", x)))
        return x * self.weights["layer_output_scale"]


def delta_rule(queries, keys, values, gates, rates, state):
    """Each token's output, and the state after it. A state is by head, value and key."""
    outputs = []
    states = []
    for query, key, value, gate, rate in zip(queries, keys, values, gates, rates, strict=True):
        state = state * np.exp(gate)[:, None, None]
        error = value - np.einsum("hvk,hk->hv", state, key)
        state = state + np.einsum("h,hv,hk->hvk", rate, error, key)
        outputs.append(np.einsum("hvk,hk->hv", state, query) / np.sqrt(query.shape[-1]))
        states.append(state)
    return np.array(outputs), np.array(states)


class Reference:
    """For a pair and a whole text. A draft starts after its first `length` tokens, and goes on with `path`."""

    def __init__(self, pair, text):
        self.model = pair.model
        self.head = pair.head
        self.text = list(text)
        is_gemma = self.model.architecture == "gemma4"
        self.embeddings = self.model["token_embd"].astype(float) * (WIDTH**0.5 if is_gemma else 1)
        self.layer_inputs = [self.embeddings[self.text]]
        self.shared_caches = []
        for index in range(LAYERS):
            layer = Layer(self.model, index)
            x = self.layer_inputs[-1]
            if is_gemma and index < 2:
                self.shared_caches.append(layer.cache(layer.norm("attn_norm", x)))
            self.layer_inputs.append(layer.run(x, self.shared_caches[index % 2] if is_gemma else None))
        final = self.layer_inputs.pop()
        self.layer_inputs.append(
            final if self.model.architecture == "step35" else norm(final, self.model["output_norm"])
        )
        self.tapped = np.hstack([self.layer_inputs[at] for at in self.head.settings.get("target_layers", [LAYERS])])

    def head_logits(self, length, path, block_length):
        if self.head.architecture == "dflash":
            return self._dflash(length, path, block_length)
        return {"eagle3": self._eagle, "gemma4-assistant": self._assistant}.get(self.head.architecture, self._mtp)(
            length, path
        )

    def _mtp(self, length, path):
        tokens = [*self.text[:length], *path]
        states = delayed(self.tapped[:length], 1)
        for depth in range(len(path) + 1):
            layer = Layer(self.head, LAYERS + min(depth, self.head.settings["nextn_predict_layers"] - 1))
            parts = layer.norm("nextn.enorm", self.embeddings[tokens[: len(states)]]), layer.norm("nextn.hnorm", states)
            state = layer.run(layer.times("nextn.eh_proj", np.hstack(parts)))[-1]
            normed = layer.norm("nextn.shared_head_norm", state)
            states = np.vstack([states, normed if self.head.architecture == "qwen35" else state])
        return self.model["output"] @ normed

    def _assistant(self, length, path):
        head = self.head
        state = self.tapped[length - 2]
        for token in self.text[length - 1], *path:
            x = np.r_[self.embeddings[token], state][None] @ head["nextn.pre_projection"].T
            for index, cache in enumerate(self.shared_caches):
                x = Layer(head, index).run(x, [part[: length - 1] for part in cache], np.array([length - 1]))
            normed = norm(x[0], head["output_norm"])
            state = head["nextn.post_projection"] @ normed
        return head["token_embd"] @ normed

    def _eagle(self, length, path):
        head = self.head
        layer = Layer(head, 0)
        tapped = self.tapped[: length - 1]
        states = (norm(tapped, head["enc.output_norm"]) if head.settings.get("norm_before_fc") else tapped) @ head[
            "fc"
        ].T
        embeddings = head.tensors.get("token_embd", self.embeddings)[[*self.text[1:length], *path]]
        for _ in range(len(path) + 1):
            normed = layer.norm("attn_norm_2", states)
            inputs = np.hstack([layer.norm("attn_norm", embeddings[: len(states)]), normed])
            x = normed if head.settings.get("norm_before_residual") else states
            x = x + layer.attend(inputs, np.arange(len(x)), layer.cache(inputs))
            states = np.vstack([states, x[-1] + layer.feed_forward(layer.norm("ffn_norm", x[-1]))])
        logits = head.tensors.get("output", self.model["output"]) @ norm(states[-1], head["output_norm"])
        return self._only(head["d2t"], logits) if "d2t" in head.tensors else logits

    def _dflash(self, length, path, block_length):
        head = self.head
        context = norm(self.tapped[: length - 1] @ head["fc"].T, head["enc.output_norm"])
        anchor = self.text[length - 1]
        x = self.embeddings[[anchor, *[MASK] * (block_length - 1)]]
        for index in range(2):
            layer = Layer(head, index)
            inputs, finish = _convolved(layer, "attn", layer.norm("attn_norm", x))
            cache = layer.cache(np.vstack([context, inputs]))
            x = x + finish(layer.attend(inputs, len(context) + np.arange(len(x)), cache, is_causal=False))
            inputs, finish = _convolved(layer, "ffn", layer.norm("ffn_norm", x))
            x = x + finish(layer.feed_forward(inputs))
        states = norm(x, head["output_norm"])[0 if head.settings.get("sample_from_anchor") else 1 :]
        rows = states @ self.model["output"].T
        depth = len(path)
        if "markov_w1" in head.tensors:
            token = anchor
            for row in rows:
                row += head["markov_w2"] @ head["markov_w1"][token]
                token = row.argmax()
        choices = np.argsort(-rows)[:, :3]
        if "selector_hidden" in head.tensors:
            before = head["selector_predecessor"][[anchor, *path][-1]] * (head["selector_hidden"] @ states[depth])
            return self._only(choices[depth], (rows[depth] + head["selector_successor"] @ before)[choices[depth]])
        if "lilicorr.hidden_size" in head.settings:
            first, outgoing, incoming = self._scorer(rows, choices, states, context[-1])
            before = outgoing[depth - 1, list(choices[depth - 1]).index(path[-1])] if path else first
            return self._only(choices[depth], head.settings["lilicorr.logit_scale"] * incoming[depth] @ before)
        return rows[depth]

    def _scorer(self, rows, choices, states, latest):
        """LiliCorr's unit vectors: one out of the anchor, and one out of and one into each choice."""
        head = self.head

        def linear(name, x):
            return x @ head[name].T + head[f"{name}.bias"]

        shares = np.take_along_axis(softmax(rows), choices, 1)
        ranks = np.broadcast_to(np.arange(3), shares.shape)
        features = np.stack([np.log(shares), shares, np.log(shares / shares[:, :1]), ranks / 2, ranks == 0], -1)
        features = (
            norm(features - features.mean(-1, keepdims=True), head["blk.3.ffn_norm"]) + head["blk.3.ffn_norm.bias"]
        )
        x = linear("blk.3.ffn_down", silu(linear("blk.3.ffn_up", features)))
        x += linear("lilicorr.token_proj", self.embeddings[choices]) + head["lilicorr.rank_embedding"]
        x += (linear("lilicorr.pass_hidden_proj", states) + head["lilicorr.slot_embedding"])[:, None]
        x = x.reshape(3 * (BLOCK_SIZE - 1), -1)
        joined = linear("lilicorr.layers.0.attn.in_proj", norm(x, head["blk.2.attn_norm"]))
        queries, keys, values = joined.reshape(len(x), 3, 2, 16).transpose(1, 2, 0, 3)
        mixed = softmax(queries @ keys.transpose(0, 2, 1) / 4 + head["lilicorr.attention_bias.bias"]) @ values
        x += linear("blk.2.attn_output", mixed.transpose(1, 0, 2).reshape(x.shape))
        x += linear("blk.2.ffn_down", silu(linear("blk.2.ffn_up", norm(x, head["blk.2.ffn_norm"]))))
        x = norm(x, head["lilicorr.output_norm"]).reshape(*choices.shape, -1)
        anchor = norm(linear("lilicorr.context_proj", latest), head["lilicorr.anchor_norm"])
        joined = np.concatenate([x, np.broadcast_to(anchor, x.shape), x * anchor], -1)
        factors = silu(linear("lilicorr.factor_input_proj", joined))
        sources = {"anchor_out": anchor, "out": factors, "in": factors}
        return [unit(linear(f"lilicorr.{name}_head", source)) for name, source in sources.items()]

    def _only(self, tokens, scores):
        logits = np.full(self.model.vocabulary, -np.inf)
        logits[tokens] = scores
        return logits


def _convolved(layer, part, x):
    """DFlash2 convolves what goes into a part, and what comes out, with filters that depend on what goes in."""
    if f"{part}_conv_base" not in layer.weights:
        return x, lambda outputs: outputs
    changes = layer.times(f"{part}_conv_proj", x).reshape(len(x), 2, 2, -1)
    filters = layer.weights[f"{part}_conv_base"] + np.repeat(changes, 32, axis=-1)

    def convolve(rows, side):
        return filters[:, side, 0] * rows + filters[:, side, 1] * delayed(rows, 1)

    return convolve(x, 0), lambda outputs: convolve(outputs, 1)
