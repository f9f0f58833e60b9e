"""Connected components and variable ordering of the constraint graph, whose vertices are traits."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

import networkx as nx

type Constraint = tuple[int, float]
"""A term and its cost: the log factor on the weight of a world that violates it; -inf for a hard rule."""

_MAX_ELIMINATION_DEGREE = 12


class Component(NamedTuple):
    """A connected component of the constraint graph: its variables and their constraints."""

    variables: tuple[int, ...]
    constraints: tuple[Constraint, ...]


def index_occurrences(
    constraints: Sequence[Constraint], scopes: Sequence[frozenset[int]]
) -> dict[int, list[int]]:
    """Map each variable to the indices of the `constraints` whose scope contains it."""
    occurrences = defaultdict(list)
    for index, (term, _) in enumerate(constraints):
        for variable in scopes[term]:
            occurrences[variable].append(index)
    return occurrences


def split_components(
    variables: Iterable[int], constraints: Sequence[Constraint], scopes: Sequence[frozenset[int]]
) -> list[Component]:
    """Split a constraint graph into connected components.

    Args:
        variables: Unassigned variables. Each unconstrained one forms its own component.
        constraints: Constraints on them. Each one with an empty scope forms its own component.
        scopes: The variables of each term.

    Returns:
        The components, with sorted variables and constraints.
    """
    # This runs at every branch of the compiler, where building a networkx graph would take most of the time.
    unvisited = index_occurrences(constraints, scopes)
    components = [Component((), (constraint,)) for constraint in constraints if not scopes[constraint[0]]]
    components += [Component((variable,), ()) for variable in variables if variable not in unvisited]
    while unvisited:
        start, queue = unvisited.popitem()
        members, constraint_indices = [start], set()
        for index in queue:
            if index not in constraint_indices:
                constraint_indices.add(index)
                for variable in scopes[constraints[index][0]]:
                    if variable in unvisited:
                        members.append(variable)
                        queue += unvisited.pop(variable)
        components.append(
            Component(
                tuple(sorted(members)), tuple(sorted([constraints[index] for index in constraint_indices]))
            )
        )
    return components


def rank_variables(component: Component, scopes: Sequence[frozenset[int]]) -> dict[int, int]:
    """Rank variables so that branching on the highest rank first splits `component` evenly.

    Low-degree variables are eliminated in rounds of non-adjacent vertices, so a chain of n variables gets log
    n ranks. Source: Liu (1985), "Modification of the Minimum-Degree Algorithm by Multiple Elimination".

    Args:
        component: The component to order.
        scopes: The variables of each term.

    Returns:
        The elimination round of each variable. Variables of the dense core all have the highest rank.
    """
    graph = nx.empty_graph(component.variables)
    core: set[int] = set()
    for scope in {scopes[term] for term, _ in component.constraints}:
        if len(scope) > _MAX_ELIMINATION_DEGREE + 1:
            core |= scope
        else:
            graph.add_edges_from(combinations(scope, 2))
    ranks: dict[int, int] = {}
    rank = 0
    while candidates := sorted(
        (d, v) for v, d in graph.degree if d <= _MAX_ELIMINATION_DEGREE and v not in core
    ):
        neighbors: set[int] = set()
        for degree, variable in candidates:
            if degree <= candidates[0][0] + 1 and variable not in neighbors:
                neighbors.update(graph[variable])
                graph.add_edges_from(combinations(graph[variable], 2))
                graph.remove_node(variable)
                ranks[variable] = rank
        rank += 1
    return ranks | dict.fromkeys(graph, rank)
