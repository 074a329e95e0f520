"""Evaluation of an expression's possible values, through constants, imports, spreads and simple functions."""

import codecs
from collections.abc import Collection, Iterable, Iterator
from itertools import islice, pairwise, product
from typing import TypeGuard

from evalfleet.graders.files.syntax_tree import CALLS, FUNCTIONS, MEMBERS, NAMES, Node, get_method_name
from evalfleet.graders.guardrails.typescript import values as js
from evalfleet.graders.guardrails.typescript.program import Definition, External, ProgramIndex, get_import_source
from evalfleet.graders.guardrails.typescript.values import Calls, Keyword, Literal, Unknown, Value, Values

_MAX_VALUES, _MAX_DEPTH, _MAX_STEPS = 64, 200, 500
_MAX_CHAIN_LENGTH = 50
_UNCONDITIONAL_NODES = {"expression_statement", "member_expression", "call_expression", "variable_declarator"}
_UNCONDITIONAL_NODES |= {"lexical_declaration", "export_statement"}
_GLOBAL_OBJECTS = ("globalThis", "global", "window", "self")


class Evaluator:
    def __init__(self, program: ProgramIndex) -> None:
        self.program = program
        self._cache: dict[tuple[Node, Calls], Values] = {}
        self._depth = self._steps = 0

    def __call__(self, node: Node, calls: Calls = js.NO_CALLS) -> Values:
        node = node.unwrapped
        if (key := (node, calls)) in self._cache:
            return self._cache[key]
        self._steps += 1
        fallback: Values = frozenset([js.make_unknown(f"({node.excerpt})")])
        if self._depth > _MAX_DEPTH or self._steps > _MAX_STEPS:
            return fallback
        cache_size = len(self._cache)
        self._cache[key] = fallback  # also the result for a cyclic reference
        self._depth += 1
        values = frozenset(self._evaluate(node, calls))
        self._depth -= 1
        # Discard subexpressions that exhausted the step budget, so that a later query evaluates them again.
        while not self._depth and self._steps > _MAX_STEPS and len(self._cache) > cache_size:
            self._cache.popitem()
        self._cache[key] = values if 0 < len(values) <= _MAX_VALUES else fallback
        if not self._depth:
            self._steps = 0
        return self._cache[key]

    def _evaluate(self, node: Node, calls: Calls) -> Iterable[Value]:
        match node.type:
            case "number":
                return [js.to_number(node.text.removesuffix("n")) or 0.0]
            case "true" | "false" | "null" | "undefined":
                return [Keyword(node.type)]
            case "string" | "template_string":
                return self._evaluate_string(node, calls)
            case kind if kind in NAMES:
                return self._evaluate_definition(self.program.find_definition(node), calls)
            case kind if kind in MEMBERS:
                owners, keys = self(node["object"], calls), self.get_keys(node.children[-1], calls)
                return [value for key in keys for value in self.get_member(owners, key)]
            case kind if kind in FUNCTIONS or kind in ("object", "array", "regex"):
                return [Literal(node, calls)]
            case "meta_property":
                return [js.make_unknown(node.text)]
            case "ternary_expression":
                return self._evaluate_ternary(node, calls)
            case "unary_expression" if node.operator in ("!", "-", "+"):
                values = self(node["argument"], calls)
                if node.operator != "!":
                    return [js.apply_operator("*", value, float(f"{node.operator}1")) for value in values]
                outcomes = map(js.to_boolean, values)
                return [js.make_opaque(node) if result is None else js.from_boolean(not result) for result in outcomes]
            case "binary_expression":
                return self._evaluate_binary(node, calls)
            case "new_expression" if node.callee.text == "Set" and node.arguments:
                return self(node.arguments[0], calls)
            case "new_expression" if node.callee.text == "Map":
                return [Literal(node, calls)]
            case "new_expression":
                callees = self(node.callee, calls)
                return [value if _is_literal(value, "class_body") else js.make_opaque(node) for value in callees]
            case "call_expression" if get_method_name(node) == "parse" and self._is_parsing_environment(node, calls):
                return self._evaluate_schema(node.callee["object"], calls)
            case "call_expression" if get_method_name(node) == "safeParse" and self._is_parsing_environment(
                node, calls
            ):
                return [Literal(node, calls)]
            case "call_expression":
                return self._evaluate_call(node, calls)
        return [js.make_opaque(node)]

    def _is_parsing_environment(self, call: Node, calls: Calls) -> bool:
        """Return whether the first argument of `call` is the environment, or an object of environment variables."""
        values = set(self.get_argument(call, 0, calls))
        for literal in [value for value in values if _is_literal(value, "object")]:
            values.remove(literal)
            values.update(*(self((part.children or [part])[-1], literal.calls) for part in literal.node.children))
        return all(isinstance(value, Unknown) and value.is_external for value in values)

    def _evaluate_string(self, node: Node, calls: Calls) -> Iterable[Value]:
        texts: list[Value] = [""]
        for part in node.children:
            pieces: Iterable[Value] = [part.text]
            if part.type == "template_substitution" and part.children:
                pieces = self(part.children[0], calls)
            elif part.type == "escape_sequence" and part.text.isascii() and "{" not in part.text:
                pieces = [codecs.decode(part.text, "unicode_escape", "replace") if part.text[1] in "xu" else part.text]
            texts = [js.apply_operator("+", text, piece) for text in texts for piece in pieces][: _MAX_VALUES + 1]
        return texts

    def _evaluate_ternary(self, node: Node, calls: Calls) -> Iterable[Value]:
        outcomes = js.to_booleans(self(node["condition"], calls))
        branches = [node["consequence" if outcome else "alternative"] for outcome in sorted(outcomes, reverse=True)]
        if [branch.type for branch in branches] == ["true", "false"]:  # equivalent to the condition itself
            return [js.make_opaque(node["condition"])]
        return [value for branch in branches for value in self(branch, calls)]

    def _evaluate_binary(self, node: Node, calls: Calls) -> Iterator[Value]:
        operator = node.operator
        for left in self(node["left"], calls):
            if operator not in ("??", "||", "&&"):
                yield from (js.apply_operator(operator, left, right) for right in self(node["right"], calls))
                continue
            is_nullish = left in (Keyword.NULL, Keyword.UNDEFINED)
            is_left = not is_nullish if operator == "??" else js.to_boolean(left) is (operator == "||")
            if isinstance(left, Unknown):
                yield Unknown(left.text, left.is_external or operator == "&&")
            if is_left and not isinstance(left, Unknown):
                yield left
            else:
                yield from self(node["right"], calls)

    def _evaluate_call(self, call: Node, calls: Calls) -> Iterator[Value]:
        if source := get_import_source(call):
            yield from self._evaluate_definition(self.program.resolve_module(source), calls)
            return
        owners = self(call.callee["object"], calls) if get_method_name(call) in ("get", "set") else frozenset()
        if maps := [value for value in owners if _is_literal(value, "new_expression")]:
            for key, owner in product(self.get_argument(call, 0, calls), maps):
                yield from self._get_map_values(owner, key) if get_method_name(call) == "get" else [owner]
        for callee in [] if maps and len(maps) == len(owners) else self(call.callee, calls):
            name = js.to_string(callee)
            if isinstance(callee, Literal) and callee.node.type in FUNCTIONS:
                yield from self.evaluate_returns(callee.node, js.push_call(calls | callee.calls, callee.node, call))
            elif name in ("Object.freeze", "Object.seal", "structuredClone") and call.arguments:
                yield from self(call.arguments[0], calls)
            elif name == "Object.assign" and call.arguments:
                yield Literal(call["arguments"], calls)
            else:
                choices = product(*(self(argument, calls) for argument in call.arguments))
                yield from (js.apply_operator(name, *operands) for operands in islice(choices, _MAX_VALUES + 1))

    def evaluate_returns(self, function: Node, calls: Calls) -> Iterator[Value]:
        body = function["body"]
        if body.type != "statement_block":
            yield from self(body, calls)
            return
        for node in self.program.returns[function]:
            yield from self(node.children[0], calls) if node.children else js.UNDEFINED
        if body.children and body.children[-1].type != "return_statement":
            yield Unknown("(no result)", is_external=True)

    def get_argument(self, call: Node, index: int, calls: Calls) -> Values:
        if spreads := [node for node in call.arguments[: index + 1] if node.type == "spread_element"]:
            return frozenset([js.make_opaque(spreads[0])])
        return self(call.arguments[index], calls) if index < len(call.arguments) else js.UNDEFINED

    def get_keys(self, key: Node, calls: Calls) -> list[str]:
        if key.type.endswith("property_identifier") and key.field_name != "index":
            return [key.text]
        expression = key.children[0] if key.type == "computed_property_name" else key
        return [js.to_string(value) for value in self(expression, calls)]

    def get_member(self, owners: Iterable[Value], key: str, visited: frozenset[Value] = frozenset()) -> set[Value]:
        values: set[Value] = set()
        for owner in owners:
            self._steps += bool(visited)
            if isinstance(owner, Literal) and owner not in visited and self._steps <= _MAX_STEPS:
                values |= self._get_literal_member(owner, key, visited | {owner})
            elif isinstance(owner, Keyword):
                values.add(Keyword.UNDEFINED)
            else:
                text = js.to_string(owner)
                name = key if text in _GLOBAL_OBJECTS else f"{text}{'' if text.endswith(':') else '.'}{key}"
                values.add(js.CONSTANTS.get(name, js.make_unknown(name, owner)))
        return values

    def find_member(self, owners: Collection[Value], keys: list[str]) -> set[Value]:
        """Return the values of the first of `keys` that is defined."""
        members = (self.get_member(owners, key) for key in keys)
        return next((values for values in members if values != js.UNDEFINED), {Keyword.UNDEFINED})

    def flatten_arrays(self, values: Iterable[Value], depth: int = 4) -> Iterator[Value]:
        """Yield `values`, flattening arrays up to `depth` levels."""
        for value in values:
            if _is_literal(value, "array") and depth:
                for item in value.node.children:
                    inner = item.children[0] if item.type == "spread_element" else item
                    yield from self.flatten_arrays(self(inner, value.calls), depth - 1)
            else:
                yield value

    def _evaluate_definition(self, definition: Definition, calls: Calls) -> Iterator[Value]:
        if isinstance(definition, External):
            name = f"{definition.package}:{definition.name}" if definition.package else definition.name
            yield js.CONSTANTS.get(name, js.make_unknown(name))
        elif definition.type == "program":
            yield Literal(definition)
        elif definition.type == "export_statement":
            yield from self(definition["value"])
        else:
            yield from self._evaluate_binding(definition, calls)
            for write in self.program.variable_writes[definition]:
                yield from self._evaluate_write(write, calls)

    def _evaluate_write(self, write: Node, calls: Calls) -> Iterable[Value]:
        is_overwrite = write.type == "assignment_expression" or write.operator in ("??=", "||=")
        return self(write["right"], calls) if is_overwrite else [js.make_opaque(write)]

    def _evaluate_binding(self, pattern: Node, calls: Calls) -> Iterable[Value]:
        """Return the initial values of the declared name or destructuring `pattern`."""
        holder, external = pattern.parent_or_self, [Unknown(pattern.excerpt, is_external=True)]
        match holder.type:
            case "variable_declarator":
                value = holder.get("value")
                return self(value, calls) if value else external
            case "function_declaration":
                return [Literal(holder, calls)]
            case "enum_declaration" | "class_declaration":
                return [Literal(holder["body"], calls)]
            case "required_parameter" | "optional_parameter":
                values = self._evaluate_parameter(
                    holder.parent_or_self.parent_or_self, holder.parent_or_self.children.index(holder), calls
                )
                return self._apply_default(values or external, holder.get("value"), calls)
            case "arrow_function":
                return self._evaluate_parameter(holder, 0, calls) or external
            case "assignment_pattern" | "object_assignment_pattern":
                return self._apply_default(self._evaluate_binding(holder, calls), holder["right"], calls)
            case "array_pattern" if not _has_holes(holder):
                return self.get_member(self._evaluate_binding(holder, calls), str(holder.children.index(pattern)))
            case "object_pattern":
                return self.get_member(self._evaluate_binding(holder, calls), (pattern.get("left") or pattern).text)
            case "pair_pattern":
                owners = list(self._evaluate_binding(holder.parent_or_self, calls))
                return [value for key in self.get_keys(holder["key"], calls) for value in self.get_member(owners, key)]
        return [js.make_opaque(holder.parent_or_self)]

    def _apply_default(self, values: Iterable[Value], default: Node | None, calls: Calls) -> Iterator[Value]:
        for value in values:
            if value is not Keyword.UNDEFINED or default is None:
                yield value
            if default and (value is Keyword.UNDEFINED or isinstance(value, Unknown)):
                yield from self(default, calls)

    def _evaluate_parameter(self, function: Node, index: int, calls: Calls) -> list[Value]:
        """Return a parameter's values from the call in `calls`, or else from every call of `function`."""
        if call := dict(calls).get(function):
            return list(self.get_argument(call, index, calls))
        name, values = _find_declaration(function), list[Value]()
        for use in self.program.references[name] if name else []:
            is_call = (
                use.outermost_wrapper.field_name == "function" and use.outermost_wrapper.parent_or_self.type in CALLS
            )
            values += (
                self.get_argument(use.outermost_wrapper.parent_or_self, index, calls)
                if is_call
                else [Unknown("(any)", True)]
            )
        return values

    def _get_literal_member(self, owner: Literal, key: str, visited: frozenset[Value]) -> set[Value]:
        node, calls = owner.node, owner.calls
        if node.type == "program":
            export = self.program.find_export(node, key)
            return set(self._evaluate_definition(export, js.NO_CALLS)) if export else {js.make_unknown(f".:{key}")}
        if node.type == "call_expression":
            return self._get_parsed_field(owner, key)
        # A class member may be inherited, or assigned in the constructor.
        default = (
            js.make_unknown(f"({node.parent_or_self.excerpt}).{key}")
            if node.type == "class_body"
            else Keyword.UNDEFINED
        )
        values, parts = set[Value]([default]), node.children
        if node.type == "array" and key in map(str, range(len(parts))) and not _has_holes(node):
            values, parts = set(self(parts[int(key)], calls)), []
        elif node.type not in ("object", "arguments", "enum_body", "class_body"):
            return {js.make_unknown(f"({node.excerpt}).{key}")}
        for part in parts:
            if part.type == "spread_element" or node.type == "arguments":
                source = part.children[0] if part.type == "spread_element" else part
                spread = self.get_member(self(source, calls), key, visited)
                is_overwrite = not any(value is Keyword.UNDEFINED or isinstance(value, Unknown) for value in spread)
                values = spread if is_overwrite else values | (spread - js.UNDEFINED)
            elif (keys := self.get_keys(part.get("key") or part.get("name") or part, calls)) and key in keys:
                values = self._evaluate_property(part, calls) | (values if len(keys) > 1 else set())
        for write in self.program.member_writes[key]:
            if self._is_possible_alias(write.children[0].unwrapped["object"], node):
                values.update(self._evaluate_write(write, calls))
        for merge in self.program.merges:
            if self._is_possible_alias(merge.arguments[0], node):
                sources = (value for source in merge.arguments[1:] for value in self(source))
                values |= self.get_member(sources, key, visited) - js.UNDEFINED
        return values

    def _get_map_values(self, owner: Literal, key: Value) -> set[Value]:
        """Return the values of `owner.get(key)`, where `owner` is a `new Map(entries)`."""
        entries, values = owner.node.arguments[:1], set(js.UNDEFINED)
        if entries and entries[0].arguments and entries[0].callee.text == "Object.entries":
            source = self(entries[0].arguments[0], owner.calls)
            values, entries = self.get_member(source, key) if isinstance(key, str) else {js.make_opaque(owner.node)}, []
        pairs = [pair for node in entries for pair in self.flatten_arrays(self(node, owner.calls), depth=1)]
        writes = [(self.get_member([pair], "0"), self.get_member([pair], "1"), True) for pair in pairs]
        for call in self.program.map_writes:
            if self._is_possible_alias(call.callee["object"], owner.node):
                keys = self.get_argument(call, 0, js.NO_CALLS) if call.arguments else {key}
                is_certain = get_method_name(call) == "set" and _find_scope(call) is _find_scope(owner.node)
                writes.append((set(keys), set(self.get_argument(call, 1, js.NO_CALLS)), is_certain))
        for keys, written, is_certain in writes:
            if key in keys or any(isinstance(value, Unknown) for value in (key, *keys)):
                values = (values - js.UNDEFINED if is_certain and keys == {key} else values) | written
        return values

    def _evaluate_property(self, part: Node, calls: Calls) -> set[Value]:
        is_getter = part.type == "method_definition" and any(token.type == "get" for token in part.raw.children)
        return set(self.evaluate_returns(part, calls) if is_getter else self(part.get("value") or part, calls))

    def _is_possible_alias(self, expression: Node, literal: Node) -> bool:
        if expression.type == "this":
            return literal in expression.iter_ancestors()
        return any(isinstance(value, Literal) and value.node is literal for value in self(expression))

    def _evaluate_schema(self, schema: Node, calls: Calls, key: str = "") -> set[Value]:
        """Return the result of parsing the environment with a zod `schema`: a `Literal` for an object schema."""
        node = schema.unwrapped
        for _ in range(_MAX_CHAIN_LENGTH):
            names = self.program.find_declarations(node)
            if names and (value := names[0].parent_or_self.get("value")):
                node = value.unwrapped
            elif node.type != "call_expression" or get_method_name(node) in ("", "transform", "pipe", "extend"):
                break
            elif get_method_name(node) in ("default", "catch"):
                return {js.make_unknown(f"process.env.{key}".rstrip(".")), *self.get_argument(node, 0, calls)}
            elif get_method_name(node) in ("object", "strictObject") and node.arguments:
                return {Literal(node, calls)}
            else:
                node = node.callee["object"].unwrapped
        return {js.make_opaque(schema)}

    def _get_parsed_field(self, parsed: Literal, key: str) -> set[Value]:
        """Return the values of `key` in a result of `parse` or `safeParse`."""
        call, calls = parsed.node, parsed.calls
        if get_method_name(call) == "safeParse":
            return self._evaluate_schema(call.callee["object"], calls) if key == "data" else {js.make_opaque(call)}
        pairs = (pair for pair in call.arguments[0].children if pair.type == "pair")
        schema = next((pair["value"] for pair in pairs if key in self.get_keys(pair["key"], calls)), None)
        return self._evaluate_schema(schema, calls, key) if schema else {js.make_opaque(call)}


def _is_literal(value: Value, node_type: str) -> TypeGuard[Literal]:
    return isinstance(value, Literal) and value.node.type == node_type


def _find_declaration(function: Node) -> Node | None:
    """Return the declaration through which `function` is called."""
    if function.type.endswith("_declaration"):
        return function.get("name")
    holder = function.outermost_wrapper.parent_or_self
    if holder.type == "export_statement":
        return holder
    return holder.get("name") if holder.type == "variable_declarator" else None


def _has_holes(array: Node) -> bool:
    """Return whether an element's index may differ from its source position, as in `[, a]` and `[...a, b]`."""
    kinds = [token.type for token in array.raw.children if token.type != "comment"]
    return "spread_element" in kinds or any(pair in (("[", ","), (",", ",")) for pair in pairwise(kinds))


def _find_scope(node: Node) -> Node:
    """Return the nearest ancestor that may execute `node` conditionally."""
    return next(parent for parent in node.iter_ancestors() if parent.type not in _UNCONDITIONAL_NODES)
