"""Simple commands: assignments, builtins, functions, other shells, and programs that may train."""

import os
import re
from dataclasses import replace
from pathlib import Path

from shardwise.errors import InputError
from shardwise.formats.shell import conditions
from shardwise.formats.shell.arithmetic import evaluate
from shardwise.formats.shell.conditions import Status
from shardwise.formats.shell.expansion import assign, calculate, fields, string
from shardwise.formats.shell.launcher import Command, find_training, shell_call
from shardwise.formats.shell.scanner import ASSIGNMENT
from shardwise.formats.shell.source import Source, read_source
from shardwise.formats.shell.start import OWN_FOLDER
from shardwise.formats.shell.state import FLAG, MARK, State, Variables, array
from shardwise.formats.shell.statements import Flow, Jump

_DECLARING = {"export", "declare", "typeset", "local", "readonly"}
_SUCCEEDING = {":", "true", "echo", "printf", "cd", "pushd", "popd", "mkdir", "touch", "ulimit"}
_FOLDERS = "."  # an array of each `cd` so far, kept among the variables so that a subshell restores it


class Interpreter(Flow):
    def __init__(self, source: Source, state: State) -> None:
        super().__init__(source, state)
        self.notes: list[str] = []
        self._shadowed: list[Variables] = []  # for each running function, what its locals hide
        self._wrappers: list[str] = []  # the words before the `sh -c` being read

    def _command(self, words: list[str]) -> Status:
        state = self.state
        count = next((i for i, word in enumerate(words) if not ASSIGNMENT.match(word)), len(words))
        assignments, words = words[:count], words[count:]
        if not words:
            for word in assignments:
                assign(word, state)
            return None if any(re.search(r"\$\((?!\()|`", word) for word in assignments) else True
        if words[0] in _DECLARING:
            return self._declare(words[0], words[1:])
        if words[0] in ("[", "test"):
            return conditions.single_brackets(words[1 : -1 if words[0] == "[" else None], state)
        argv = fields(words, state)  # before the prefixes take effect, as in bash
        if argv[:1] in (["time"], ["builtin"]):
            del argv[0]
        hidden: Variables = {}
        for word in assignments:
            self._hide(re.split(r"\W", word)[0], hidden)
            assign(word, state)
        exported = hidden.keys() - state.exported
        state.exported |= exported
        status = self._call(argv[0], argv[1:]) if argv else True
        state.exported -= exported
        self._unhide(hidden)
        return status

    def _hide(self, name: str, hidden: Variables) -> None:
        hidden.setdefault(name, self.state.variables.get(name, {}))

    def _unhide(self, hidden: Variables) -> None:
        for name, value in hidden.items():
            self.state.variables[name] = value
            if not value:
                del self.state.variables[name]

    def _declare(self, keyword: str, words: list[str]) -> Status:
        state = self.state
        options = "".join(word for word in words if word.startswith("-"))
        for word in words:
            match = ASSIGNMENT.match(word := word if ASSIGNMENT.match(word) else string(word, state))
            name = match[1] if match else word
            if keyword not in ("export", "readonly") and "g" not in options and self._shadowed:
                self._hide(name, self._shadowed[-1])
                if not match:
                    state.variables.pop(name, None)
            state.exported |= {name} if keyword == "export" or "x" in options else set()
            state.associative |= {name} if "A" in options else set()
            if match and word not in words:  # `export "A=b c"`, already expanded
                state.assign(name, word[match.end() :])
            elif match and "i" in options:
                calculate(word, state)
            else:
                assign(word, state)
        return True

    def _call(self, name: str, arguments: list[str]) -> Status:
        state = self.state
        if name in self._functions:
            self._shadowed.append({"@": state.variables.get("@", {})})
            state.variables["@"] = array(arguments)
            try:
                with self._catching("return") as statuses:
                    statuses.append(self._enter(*self._functions[name]))
            finally:
                self._unhide(self._shadowed.pop())
            return statuses[0] if len(statuses) == 1 else None
        positional = list(state.variables.get("@", {}).values())
        match name:
            case "exit" if self._guards and not self._undecided and not self.commands:
                pass  # a usage check, which fails only because no arguments are given here
            case "exit" | "return" | "break" | "continue":
                raise Jump(name, arguments == ["0"] if "".join(arguments).isdigit() else None)
            case "eval":
                return self._enter(Source(self._source.path, " ".join(arguments), self.line))
            case "source" | "." if arguments:
                return self._include(arguments[0], arguments[1:])
            case "let":
                values = [evaluate(argument, state) for argument in arguments]
                return None if not values or MARK.match(values[-1]) else values[-1] != "0"
            case "unset":
                for variable, _, key in (argument.rstrip("]").partition("[") for argument in arguments):
                    if (old := state.variables.pop(variable, {})) and key:
                        state.variables[variable] = {k: item for k, item in old.items() if k != key}
            case "shift":
                count = int(arguments[0]) if re.fullmatch(r"[0-9]{1,9}", "".join(arguments)) else 1
                state.variables["@"] = array(positional[count:])
            case "set" if arguments[:1] == ["--"]:
                state.variables["@"] = array(arguments[1:])
            case "set":
                if any(re.fullmatch(r"-[a-z]*a[a-z]*|allexport", argument) for argument in arguments):
                    state.exported.add("*")
            case "getopts" if not state.known("".join(positional)):
                return False
            case "read" | "mapfile" | "readarray" | "getopts":
                self._forget(name, arguments)
                return None
            case "printf" if arguments[:1] == ["-v"]:
                self._forget(name, arguments[1:2])
            case "cd" if arguments:
                state.assign(_FOLDERS, arguments[-1], str(len(state.variables.get(_FOLDERS, ()))))
            case "false":
                return False
            case _ if name not in _SUCCEEDING:
                return self._external([name, *arguments])
        return True

    def _forget(self, builtin: str, names: list[str]) -> None:
        for name in filter(str.isidentifier, names):
            self.state.variables[name] = {"0": self.state.mark(f"${name}, set by `{builtin}`")}

    def _external(self, argv: list[str]) -> Status:
        if FLAG.match(argv[0]):
            self.notes.append(
                f"{self.place}: {argv[0]} and what follows it belong to no command, so they are left out; "
                "look for a missing backslash before them."
            )
        elif command := find_training([*self._wrappers, *argv], self.line, self.state):
            self.commands.append(self._placed(command))
        elif call := shell_call(argv):
            before, inline, (target, *arguments) = call
            outer, self._wrappers = self._wrappers, self._wrappers + before
            with self._subshell():
                if "*" not in (exported := self.state.exported):
                    self.state.variables = {
                        k: v for k, v in self.state.variables.items() if k in exported or k == _FOLDERS
                    }
                for word in filter(ASSIGNMENT.match, before):
                    self.state.assign(*word.split("=", 1))
                self.state.variables["@"] = array(arguments[inline:])
                if script := Source(self._source.path, target, self.line) if inline else self._find(target):
                    self._enter(script)
            self._wrappers = outer
        return None

    def _placed(self, command: Command) -> Command:
        variables, exported = self.state.variables, self.state.exported
        self.state.spend(chars=len(variables))
        environment = {
            name: value["0"]
            for name, value in variables.items()
            if "0" in value and name.isidentifier() and (name in exported or "*" in exported)
        }
        environment |= dict(word.split("=", 1) for word in command.wrappers if re.match(r"\w+=", word))
        return replace(command, environment=environment, folders=tuple(variables.get(_FOLDERS, {}).values()))

    def _include(self, target: str, arguments: list[str]) -> Status:
        if not (source := self._find(target)):
            shown = MARK.sub(lambda mark: self.state.gaps(mark[0])[0].text, target)
            self.notes.append(
                f"{self.place}: the sourced file {shown} was not read, so what it sets is unknown."
            )
            return None
        hidden: Variables = {}
        if arguments:
            self._hide("@", hidden)
            self.state.variables["@"] = array(arguments)
        with self._catching("return"):
            self._enter(source)
        self._unhide(hidden)
        return True

    def _find(self, target: str) -> Source | None:
        """The script at a path relative to this one, which may start with `$(dirname "$0")`."""
        if MARK.match(target) and OWN_FOLDER.match(self.state.gaps(target)[0].text[:200]):
            target = "." + target[1:]
        path = self._source.path.parent / target
        if MARK.search(target) or Path(target).is_absolute() or not os.path.isfile(path):  # noqa: PTH113
            return None
        try:
            return read_source(path)
        except InputError:
            return None
