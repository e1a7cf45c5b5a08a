"""Reference implementation of the thesis's equations, as float64 loops over sentences and tokens.

It uses only the weights of the package's models. Comments give the thesis's equation numbers.
"""

import numpy as np

EOS = 2


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


def step_lstm(gates, cell):
    i, f, g, o = np.split(gates, 4)
    cell = sigmoid(f) * cell + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(cell), cell


def get_weights(module):
    return {name: w.double().numpy() for name, w in module.state_dict().items()}


def run_lstm(w, prefix, inputs):
    h = c = np.zeros(w[f"{prefix}.weight_hh_l0"].shape[1])
    states = []
    for x in inputs:
        gates = w[f"{prefix}.weight_ih_l0"] @ x + w[f"{prefix}.weight_hh_l0"] @ h
        h, c = step_lstm(gates + w[f"{prefix}.bias_ih_l0"] + w[f"{prefix}.bias_hh_l0"], c)
        states.append(h)
    return states


def encode(w, source):
    e = [np.tanh(w["encoder.embed_tokens.weight"][x]) for x in source]  # 2.1.1
    forward = run_lstm(w, "encoder.forward_layers.0", e)  # 2.1.2
    backward = run_lstm(w, "encoder.backward_layers.0", e[::-1])[::-1]  # 2.1.3
    return [f + b for f, b in zip(forward, backward)], forward[-1] + backward[0]  # 2.1.4, 2.1.5


def compute_translator_states(w, memory, h, target, attention="dot"):
    """Yield `s` and the attention weights before each token of `target`."""
    t = {name.removeprefix("decoder.translator."): value for name, value in w.items()}
    lstm_weights = np.hstack([t["input_gates.0.weight"], t["recurrent_gates.0.weight"]])
    cell, s, alpha = np.zeros_like(h), np.zeros(len(t["combine.weight"])), None
    for previous in [EOS, *target[:-1]]:
        e = np.tanh(t["embed_tokens.weight"][previous])  # 2.1.7
        h, cell = step_lstm(
            lstm_weights @ np.concatenate([e, s, h]) + t["input_gates.0.bias"], cell
        )
        if attention == "dot":
            alpha = softmax(np.array([m @ h for m in memory]))  # 2.2.2
        elif attention == "additive":
            query = t["attention.query.weight"] @ h
            hidden = [np.tanh(query + t["attention.key.weight"] @ m) for m in memory]
            alpha = softmax(np.array([t["attention.energy.weight"][0] @ x for x in hidden]))
        context = [] if alpha is None else sum(a * m for a, m in zip(alpha, memory))  # 2.2.1
        s = np.tanh(t["combine.weight"] @ np.concatenate([h, context]))  # 2.1.8
        yield s, alpha


def compute_lm_states(w, target, prefix="decoder.lm.network."):
    """Yield the hidden state and the logits before each token of `target`, given as LM ids."""
    inputs = [w[f"{prefix}embed_tokens.weight"][y] for y in [EOS, *target[:-1]]]
    for h in run_lstm(w, f"{prefix}layers.0", inputs):
        yield h, w[f"{prefix}output.weight"] @ h + w[f"{prefix}output.bias"]


def fuse(method, w, s, h_lm, lm_logits, weight=0.1):
    """Return the next-token distribution of fusion `method`."""
    f = {name.removeprefix("decoder.fusion."): value for name, value in w.items()}
    w_d, p = w["decoder.translator.output.weight"], softmax(lm_logits)  # 4.1.1
    if method == "shallow":
        return softmax(np.log(softmax(w_d @ s)) + weight * np.log(p))  # 3.1.1
    if method == "prenorm":
        return softmax(w_d @ s + np.log(p))  # 3.4.2
    if method == "postnorm":
        return softmax(w_d @ s) * p / (softmax(w_d @ s) @ p)  # 3.4.1, renormalized
    if method == "gated":
        gate = sigmoid(f["gate_layer.weight"][0] @ s + f["gate_layer.bias"][0])
        return softmax(w_d @ s + gate * np.log(p))
    if method == "deep":
        w_d = w_d + f["correction.weight"]
        joined = sigmoid(f["gate_layer.weight"] @ h_lm) * h_lm  # 3.2.1
    elif method == "cold":
        h_lm = f["lm_projection.weight"] / len(p) @ (lm_logits - lm_logits.max())  # 3.3.1
        joined = sigmoid(f["gate_layer.weight"] @ np.concatenate([s, h_lm])) * h_lm  # 3.3.2
    else:
        e = f.get("table", np.tanh(w["decoder.translator.embed_tokens.weight"]))
        total = sum(np.exp(e_word @ s) for e_word in e)
        c_word = [np.exp(e_word @ s) / total * e_word for e_word in e]  # 4.1.2, 4.1.3
        joined = sum(c * p_word for c, p_word in zip(c_word, p))  # 4.1.4
    return softmax(np.hstack([w_d, f["output.weight"]]) @ np.concatenate([s, joined]))  # 4.1.5-7
