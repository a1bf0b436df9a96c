"""The supervisor's side of `model add`, `model update` and `reload`, which bring options while the cluster serves."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from cluster.deployments.registry import Deployments
from cluster.deployments.service import DeploymentService
from cluster.settings import ModelSettings
from cluster.supervisor import Supervisor
from clusterctl.errors import UsageError
from clusterctl.launch.config import model_options, read_options
from clusterctl.launch.options import FLAGS, MODEL_FIELDS, UpOptions
from clusterctl.launch.settings import model_settings, tenant_settings
from clusterctl.launch.spec import LaunchSpec
from clusterctl.launch.values import checked_model_flags
from llm_engine.config import SPECULATION_MODES
from llm_engine.spec.adapters import check_name
from router.frontend import admin
from worker_link.rpc import CallError, Handler

CHECKPOINT_FIELDS = ("revision", "tokenizer", "served_model_name", "lora", "chat_template", "tool_call_parser")
"""These options of `up` suit only its own checkpoints, so a model that is added does not take them."""
LIVE_FIELDS = {"ttft_slo", "tpot_slo", "itl_slo", "idle_timeout", "request_timeout", "queue_timeout", "max_queued"}
"""A reload applies these to the running workers. Any other option of a model needs a new deployment."""


class OptionChanges:
    """The keeper of the options that the cluster was started with, and of those that it last read from its file."""

    def __init__(self, spec: LaunchSpec, supervisor: Supervisor) -> None:
        self._spec, self._supervisor, self._folder = spec, supervisor, Path(spec.sources.folder)
        self._defaults = spec.options
        self._last_read = {model.names[0]: model for model in spec.models}

    def handlers(self) -> list[Handler]:
        return [
            admin.AddModel.handled_by(self._add),
            admin.UpdateModel.handled_by(self._update),
            admin.Reload.handled_by(lambda _: self._reload()),
        ]

    async def _add(self, call: admin.AddModel) -> dict[str, Any]:
        async with self._supervisor.changing() as deployments:
            check_name(call.name, (), kind="a model")
            if not call.model:
                raise CallError(f"give the model to serve as {call.name}")
            if any(call.name in each.settings.names for each in deployments.current):
                raise CallError(f"{call.name} is served already; `clusterctl model update` changes it")
            defaults = replace(self._defaults, **{name: getattr(UpOptions(), name) for name in CHECKPOINT_FIELDS})
            if defaults.speculate not in SPECULATION_MODES:  # a draft model
                defaults = replace(defaults, speculate=UpOptions().speculate)
            return await self._deploy(deployments, call.name, defaults, call)

    async def _update(self, call: admin.UpdateModel) -> dict[str, Any]:
        async with self._supervisor.changing() as deployments:
            current = deployments.find(call.name)
            options = replace(_options_now(current), revision=None) if call.model else _options_now(current)
            return await self._deploy(deployments, current.name, options, call)

    async def _deploy(
        self, deployments: Deployments, name: str, defaults: UpOptions, call: admin.AddModel | admin.UpdateModel
    ) -> dict[str, Any]:
        with _refusing():
            given = msgspec.json.decode(call.flags_json or "{}", type=dict[str, Any])
            flags = checked_model_flags(given | {"model": call.model or defaults.model}, self._folder)
            flags["served_model_name"] = (name, *flags.get("served_model_name", defaults.served_model_name))
            options = model_options(defaults, self._folder, flags)
        [deployment] = await deployments.prepare([model_settings(options)])
        await deployments.switch([deployment])
        return deployment.describe()

    async def _reload(self) -> admin.Reloaded:
        """Apply what has changed in the file since it was last read. So a change that a command has made stays."""
        if not self._spec.sources.config_file:
            raise CallError("the cluster was started without --config, so there is no file to reload")
        async with self._supervisor.changing() as deployments:
            with _refusing():
                options, models = await asyncio.to_thread(read_options, self._spec.sources)
                in_file = {model.names[0]: self._with_running_cluster(model) for model in models}
                running = {each.name: each for each in deployments.current}
                gone = [name for name in in_file if name not in running and in_file[name] == self._last_read.get(name)]
                wanted = {name: self._wanted(in_file[name], running.get(name)) for name in in_file if name not in gone}
            tenants = tenant_settings(self._spec, options)
            removed = [name for name in self._last_read if name in running and name not in in_file]
            changed = {name: _changed(running[name], each) for name, each in wanted.items() if name in running}
            started = [each for name, each in wanted.items() if name not in running or changed[name] - LIVE_FIELDS]
            prepared = await deployments.prepare(started, removed)

            changes = [f"added {name}" for name in wanted if name not in running]
            changes += [f"changed {_keys(fields)} of {name}" for name, fields in changed.items() if fields]
            changes += [f"removed {name}" for name in removed]
            if tenants != deployments.tenants:
                changes.append("changed the tenants")
            first_name = deployments.current[0].name
            for name, fields in changed.items():
                if fields and fields <= LIVE_FIELDS:
                    running[name].configure(wanted[name])
            deployments.tenants = tenants
            await deployments.switch(prepared, removed, first=list(in_file))
            if deployments.current[0].name != first_name:
                changes.append(f"{deployments.current[0].name} now answers a request that names no model")
            self._defaults, self._last_read = self._with_running_cluster(options), in_file
            notes = [f"{name} was removed, and stays so; `clusterctl model add` serves it again" for name in gone]
            notes += [*_kept_from_commands(deployments, in_file), *unserved_rights(deployments)]
            return admin.Reloaded(changes, notes, self._needs_restart(options))

    def _with_running_cluster(self, options: UpOptions) -> UpOptions:
        """Return a model's options among those that the whole cluster runs with."""
        return replace(self._spec.options, **{name: getattr(options, name) for name in MODEL_FIELDS})

    def _wanted(self, in_file: UpOptions, running: DeploymentService | None) -> ModelSettings:
        """Return the settings of a model in the file: those that it runs with, and over them the file's changes."""
        if not running or not (earlier := self._last_read.get(running.name)):
            return model_settings(in_file)
        fields = _differences(earlier, in_file)
        if "model" in fields:
            fields.add("revision")
        values = {name: getattr(in_file, name) for name in fields}
        return model_settings(model_options(_options_now(running), self._folder, values))

    def _needs_restart(self, options: UpOptions) -> list[str]:
        names = (field.name for field in FLAGS if field.name not in MODEL_FIELDS)
        return [name.replace("_", "-") for name in names if getattr(options, name) != getattr(self._spec.options, name)]


def unserved_rights(deployments: Deployments) -> list[str]:
    """Name the models that tenants have a right to, but that are not served. Each may be a misspelling."""
    served = deployments.catalog().usable("")
    return [
        f"the tenant {tenant} may use {name!r}, which is not served"
        for tenant, settings in deployments.tenants.items()
        for name in settings.models or ()
        if name not in served
    ]


def _options_now(deployment: DeploymentService) -> UpOptions:
    """Return a model's options, with the pools and the adapters that it has by now."""
    options, sizes = UpOptions(**deployment.settings.flags), deployment.pools.sizes
    lora = tuple(f"{adapter.name}={adapter.source}" for adapter in deployment.adapters.served)
    return replace(options, prefill=sizes["prefill"], decode=sizes["decode"] or options.decode, lora=lora)


def _differences(first: UpOptions, second: UpOptions) -> set[str]:
    """Return the options of a model that differ. `tp` is left out, since the degree of each pool follows it."""
    first, second = (replace(each, served_model_name=each.names, tp=1) for each in (first, second))
    return {name for name in MODEL_FIELDS if getattr(first, name) != getattr(second, name)}


def _changed(running: DeploymentService, wanted: ModelSettings) -> set[str]:
    """Return the options in which `wanted` differs, counting a new text in the template's file."""
    fields = _differences(_options_now(running), UpOptions(**wanted.flags))
    return fields | {"chat_template"} if wanted.chat.template != running.settings.chat.template else fields


def _kept_from_commands(deployments: Deployments, in_file: Mapping[str, UpOptions]) -> Iterator[str]:
    for each in deployments.current:
        if each.name not in in_file:
            yield f"{each.name} is not in the file, and stays; `clusterctl model remove` removes it"
        elif fields := _differences(_options_now(each), in_file[each.name]):
            yield f"{each.name} keeps the {_keys(fields)} that it was given while it ran, unlike the file"


def _keys(fields: set[str]) -> str:
    return ", ".join(name.replace("_", "-") for name in MODEL_FIELDS if name in fields)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise CallError(str(error)) from None
    except (msgspec.DecodeError, RecursionError):
        raise CallError('flags_json must be a JSON object of flags, such as {"decode": 2}') from None
