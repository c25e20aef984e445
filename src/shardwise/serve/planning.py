"""Planning a deployment, from users' options to a result and saved files."""

import math
import signal
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from shardwise.errors import InputError, flag
from shardwise.files import write_text
from shardwise.formats.calibration import load_calibration
from shardwise.formats.deployment_file import deployment_text
from shardwise.formats.launch_commands import launch_scripts
from shardwise.formats.load import workload_from
from shardwise.formats.origin import Origin
from shardwise.formats.serving_cast.write import serving_cast_files
from shardwise.formats.traffic import closed_loop, is_paced, traffic_from
from shardwise.hardware.catalogue import load_device
from shardwise.models.catalogue import hub_id
from shardwise.serve.inputs import model_of, origin_of
from shardwise.serving.curves import simulate_with_curves
from shardwise.serving.planning.closed_loops import front, under_load
from shardwise.serving.planning.goal import PINS, PlanSettings, Targets
from shardwise.serving.planning.least_cost import least_cost
from shardwise.serving.planning.most_traffic import most_traffic
from shardwise.serving.planning.result import Plan, Planned, Question
from shardwise.serving.planning.search import Answer, Search
from shardwise.serving.planning.space import Candidate, Space
from shardwise.serving.planning.trials import MOST_AT_ONCE
from shardwise.serving.resolve import resolve_deployment
from shardwise.serving.settings import MAX_ENGINES, DeploymentSettings, LoadSettings
from shardwise.serving.simulate import replicas_of
from shardwise.validation import validate

_LIMITS = ("max_batch_tokens", "max_seqs")


def plan(
    model: str | Path,
    *,
    calibration: str | Path | None = None,
    save: str | Path | None = None,
    workers: int = 1,
    curves: bool = False,
    **settings: Any,
) -> Plan:
    """The best deployments. `settings` are `simulate`'s, which are then pinned, and those of `Choices`.

    With `workers` above 1, trials run in so many processes. `curves` adds what a page draws.
    """
    given = cast(dict[str, Any], validate(PlanSettings, settings, flag))
    origin, draft = origin_of(model), origin_of(given["draft_model"]) if "draft_model" in given else None
    load = cast(LoadSettings, {name: given[name] for name in LoadSettings.__annotations__ if name in given})
    targets = Targets(
        ttft_s=given.get("ttft_ms", math.inf) / 1e3,
        tpot_s=given.get("tpot_ms", math.inf) / 1e3,
        share=round(given.get("percentile", 90) / 100, 6),
    )
    space = _space(origin, draft, given, load, targets, calibration)
    with ExitStack() as stack:
        pool = None
        if workers > 1:  # Ctrl-C reaches the workers too, but it is for this process to end them
            pool = ProcessPoolExecutor(workers, None, signal.signal, (signal.SIGINT, signal.SIG_IGN))
            stack.callback(pool.shutdown, cancel_futures=True)
        search = Search(
            space=space,
            targets=targets,
            prices=_prices(given),
            top=given.get("top", 3),
            map=pool.map if pool else map,
        )
        result = _answer(search, given, load)
        if curves and result.plans:
            sized = {"devices": result.plans[0].simulation.devices} | given
            search = replace(search, space=_space(origin, draft, sized, load, targets, calibration))
            result = _with_curves(search, result, load)
    if result.plans and save is not None:
        names = [
            _served_name(spec, each)
            for spec, each in ((model, origin), (given.get("draft_model"), draft))
            if spec and each
        ]
        result = replace(
            result, notes=(*result.notes, *_save(Path(save), space, result.plans[0], origin, draft, names))
        )
    return result


def _space(
    origin: Origin,
    draft: Origin | None,
    given: Mapping[str, Any],
    load: LoadSettings,
    targets: Targets,
    calibration: str | Path | None,
) -> Space:
    if not given.get("device"):
        raise InputError("Missing --device; see `shardwise list devices`, or give a YAML datasheet.")
    if not given.keys() & {"devices", "request_rate", "trace"} or not (is_paced(load) or "devices" in given):
        raise InputError(
            "Give --devices to find the most traffic, or --request-rate to find the fewest devices."
        )
    model, names = model_of(origin), [*given["device"], *filter(None, [given.get("prefill_device")])]
    devices = {name: load_device(name) for name in names}
    pins = {
        name: given[name] for name in DeploymentSettings.__annotations__ if name in given and name in PINS
    }
    # Resolving once finds the contradictions among the pins, and the format that the weights come in.
    first = {name: given[name][0] for name in ("device", "weight_dtype") if given.get(name)}
    plain = resolve_deployment(model, cast(DeploymentSettings, pins | first), devices.__getitem__)
    return Space(
        model=model,
        draft_model=model_of(draft) if draft else None,
        pins=pins,
        choices={
            "device": list(dict.fromkeys(given["device"])),
            "weight_dtype": list(dict.fromkeys(given.get("weight_dtype") or [plain.weight_dtype])),
            "kv_dtype": list(dict.fromkeys(given.get("kv_dtype") or [plain.kv_dtype])),
        },
        devices_named=devices,
        devices=given.get("devices"),
        calibration=load_calibration(calibration),
        traffic=traffic_from(load, targets.share),
    )


def _prices(given: Mapping[str, Any]) -> dict[str, float]:
    devices, prices = given["device"], list(given.get("price_per_device_hour", ()))
    if len(prices) not in (0, 1, len(devices)):
        raise InputError(
            f"--price has {len(prices)} values; give one, or one for each of the {len(devices)} --device."
        )
    priced = dict(zip(devices, prices * len(devices), strict=False))
    if prices and "prefill_device" in given:
        priced.setdefault(given["prefill_device"], given.get("prefill_price_per_device_hour", prices[0]))
    return priced


def _answer(search: Search, given: Mapping[str, Any], load: LoadSettings) -> Plan:
    space, question = search.space, _question(given, load)
    if not space.sides() and space.pins.keys() & {"tp", "pp", "ep", "attention_dp", "dcp", "replicas"}:
        raise InputError(
            next(iter(space.refusals), f"The pinned layout needs more than --devices {space.devices}.")
        )
    rate = given.get("request_rate") or (
        workload_from(load).request_rate if question == "least_cost" else None
    )
    if question == "least_cost" and not rate:
        raise InputError("The trace's requests all come at once; give --request-rate or --devices.")
    candidates = search.candidates(rate)
    if question in ("most_traffic", "least_cost") and candidates:
        _check_size(candidates[0], rate)
    if question == "most_traffic":
        answers = most_traffic(search, candidates)
    elif question == "least_cost":
        answers = least_cost(search, candidates, rate or 0)
    else:
        answers = (
            front(search, partial(closed_loop, load))
            if question == "pareto_front"
            else under_load(search, workload_from(load))
        )
    result = Plan(
        question=question,
        percentile=100 * search.targets.share,
        plans=tuple(
            _planned(search, each)
            for each in (answers if question == "pareto_front" else answers[: search.top])
        ),
        deployments_considered=len(candidates),
        needed_request_rate=rate,
        disaggregation=_verdict_on_modes(search, question, answers),
        notes=answers[0].simulation.notes if answers else (),
    )
    return result if answers else _explained(search, result, rate)


def _with_curves(search: Search, result: Plan, load: LoadSettings) -> Plan:
    """The first plan is simulated again, since a search keeps no requests."""
    best, space = result.plans[0], search.space
    if result.question == "pareto_front":
        workload = closed_loop(load, best.concurrency or 1)
    else:
        result = replace(
            result, _front=tuple(_planned(search, each) for each in front(search, partial(closed_loop, load)))
        )
        paced = result.question != "given_load"
        workload = (
            space.traffic.at(best.request_rate, best.simulation.requests) if paced else workload_from(load)
        )
    limits_s = {"ttft_ms": search.targets.ttft_s, "tpot_ms": search.targets.tpot_s}
    targets: Any = {name: 1e3 * limit_s for name, limit_s in limits_s.items() if limit_s < math.inf}
    deployment = space.deployment(best.deployment)
    again = simulate_with_curves(deployment, replicas_of(deployment, space.calibration), workload, targets)
    return replace(result, _curves=again._curves)


def _check_size(best: Candidate, rate: float | None) -> None:
    if (at_once := (rate or best.rate) * best.e2e_s) > MOST_AT_ONCE:
        raise InputError(
            f"About {at_once:,.0f} requests would be in flight, and the limit is {MOST_AT_ONCE:,}; "
            "plan a part of the traffic or of the devices, and repeat that deployment."
        )


def _question(given: Mapping[str, Any], load: LoadSettings) -> Question:
    if not is_paced(load):
        return "given_load"
    if "request_rate" in given or "devices" not in given:
        return "least_cost"
    return "most_traffic" if given.keys() & {"ttft_ms", "tpot_ms"} else "pareto_front"


def _planned(search: Search, answer: Answer) -> Planned:
    settings = answer.candidate.settings
    deployment = search.space.deployment(settings)
    sides = zip(deployment.pools, ("prefill_", "") if deployment.disaggregated else ("",), strict=True)
    limits = {f"{side}{name}": getattr(pool, name) for pool, side in sides for name in _LIMITS}
    return Planned(
        deployment={"engine": deployment.engine, **settings, **limits},
        request_rate=answer.rate,
        concurrency=answer.concurrency,
        limited_by=answer.limit,
        cost_per_hour=search.cost(answer.candidate) if search.prices else None,
        simulation=answer.simulation,
    )


def _verdict_on_modes(search: Search, question: Question, answers: Sequence[Answer]) -> str | None:
    if len(search.space.modes) < 2 or not answers or question == "pareto_front":
        return None
    best = answers[0]
    pays = split = best.simulation.mode == "disaggregated"
    other = next((each for each in answers if each.simulation.mode != best.simulation.mode), None)
    if other is None:
        detail = f"no {'aggregated' if split else 'disaggregated'} deployment that was tried does as well"
    elif question == "least_cost":
        more = search.cost(other.candidate) / search.cost(best.candidate) - 1
        pays = split and more > 0
        detail = (
            f"the best {other.simulation.mode} deployment costs {f'{more:.0%} more' if more else 'the same'}"
        )
    else:
        detail = f"the best {other.simulation.mode} deployment serves {1 - other.rate / best.rate:.0%} less"
    return f"Disaggregation {'pays' if pays else 'does not pay'}: {detail}."


def _explained(search: Search, result: Plan, rate: float | None) -> Plan:
    """Which target fails, and the best that can be had."""
    quickest, targets = list(search.quickest()), search.targets
    if not quickest:
        return replace(result, reason=next(reversed(search.space.refusals), "No layout fits these devices."))
    (first, by_ttft), (second, by_tpot) = quickest
    figures = (("TTFT", by_ttft.ttft_s, targets.ttft_s), ("TPOT", by_tpot.tpot_s, targets.tpot_s))
    failed = [
        f"The {name} target of {1e3 * target_s:g} ms fails: the best that can be had is "
        f"{1e3 * best_s:.1f} ms, for one request at a time."
        for name, best_s, target_s in figures
        if best_s > target_s
    ]
    closest = list({each.candidate.shape: each for each in (first, second)}.values())
    if not failed and rate and search.space.devices and (most := most_traffic(search, search.candidates())):
        if most[0].rate >= rate:
            return replace(result, plans=(_planned(search, most[0]),), notes=most[0].simulation.notes)
        failed, closest = (
            [f"With a safe margin, the devices serve {most[0].rate:.3g} requests/s, not {rate:g}."],
            most[:1],
        )
    if not failed and rate and not search.space.devices and not result.deployments_considered:
        failed, closest = [f"{rate:,g} requests/s need more than {MAX_ENGINES:,} devices, the limit."], []
    reason = " ".join(failed) or (
        f"None that was tried holds under this load. For one request at a time, the best TTFT is "
        f"{1e3 * by_ttft.ttft_s:.1f} ms and the best TPOT {1e3 * by_tpot.tpot_s:.1f} ms."
    )
    return replace(result, reason=reason, closest=tuple(_planned(search, each) for each in closest))


def _served_name(spec: str | Path, origin: Origin) -> str:
    """What an engine loads: a hub id, or the folder of a config."""
    path = Path(spec)
    if path.exists():
        return str(path.resolve().parent if path.is_file() else path.resolve())
    return hub_id(origin.name) or str(spec)


def _save(
    folder: Path, space: Space, best: Planned, origin: Origin, draft: Origin | None, names: Sequence[str]
) -> Iterator[str]:
    deployment, result = space.deployment(best.deployment), best.simulation
    lengths = (
        round(rate / result.requests_per_s)
        for rate in (result.input_tokens_per_s, result.output_tokens_per_s)
    )
    cast_files, notes = serving_cast_files(
        deployment,
        names[0] if not Path(names[0]).is_dir() or (Path(names[0]) / "config.json").exists() else origin.name,
        request_rate=best.request_rate,
        num_requests=result.requests,
        input_tokens=next(lengths),
        output_tokens=next(lengths),
    )
    files = {
        "deployment.yaml": deployment_text(deployment, origin, draft),
        **cast_files,
        **launch_scripts(deployment, *names),
    }
    for name, text in files.items():
        write_text(folder / name, text)
    yield from notes
    yield f"Saved {', '.join(files)} in {folder}."
