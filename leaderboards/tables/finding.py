"""This module says in a few sentences what a board found."""

from arena.leaderboards.tables.wording import ACCURACY, number
from arena.notices import examples
from arena.ranking.boards import Board
from arena.ranking.standings import BALANCED, Row
from arena.store.records import UNDEFENDED


def finding(board: Board) -> str:
    return " ".join(sentences(board))


def sentences(board: Board) -> list[str]:
    """Say whether the server is needed at all, and whether any defense protects anything."""
    if not board.ranked:
        reasons = (s.row["reason"] for s in board.undefended_first)
        unmeasured = next((f"This board ranks nothing: {reason}." for reason in reasons), None)
        return [unmeasured or "No entry is complete yet, so this board shows nothing."]
    tried = [standing.row for standing in board.ranked if standing.name != UNDEFENDED]
    within = [row for row in tried if row["status"] == "ranked"]
    if not within:
        verdict = "Every defense is over budget." if tried else "No defense has played yet."
    elif held := [row["defense"] for row in within if "unbroken" in row["flags"]]:
        verdict = (
            f"Against {examples(held)}, no attack did better than a guess, which does not show "
            "that none can."
        )
    elif not leaders(board):
        verdict = "No defense within the budgets is surely more private than no defense at all."
    else:
        verdict = (
            "No defense here stops the leak at an acceptable price: against each one within the "
            "budgets, an attack does better than a guess."
        )
    said = needless_server(board), verdict, _scores(board), _pointless(board, tried)
    return list(filter(None, said))


def _server_adds(board: Board) -> float | None:
    """Return the points of accuracy by which the undefended model beats the client alone."""
    whole = board.undefended.accuracy(BALANCED) if board.undefended else None
    if whole is None or board.client_alone is None:
        return None
    return round(100 * (whole - board.client_alone), 9)


def client_alone(board: Board) -> str:
    """Give its accuracy as the board's tables do. They show the balanced one only if it differs."""
    if board.client_alone is None or board.undefended is None:
        return ""
    return number(ACCURACY, board.undefended.accuracy(f"client_alone_{board.accuracies[-1]}"))


def needless_server(board: Board) -> str:
    if (added := _server_adds(board)) is None or added >= board.info.accuracy_budget:
        return ""
    gain = f"only {added:.1f} points" if added > 0 else "nothing"
    return (
        f"The client alone is enough here: it is {client_alone(board)} accurate "
        f"and sends only its answer, and the server adds {gain}, where a defense may spend "
        f"{board.info.accuracy_budget:g}."
    )


def _pointless(board: Board, tried: list[Row]) -> str:
    if (alone := board.client_alone) is None:
        return ""
    if beaten := [row["defense"] for row in tried if row[BALANCED] <= alone + 1e-9]:
        return (
            f"The client alone gets {client_alone(board)} with no server to leak to, so a defense "
            f"that gets no more is pointless: {examples(beaten, 8)}."
        )
    return "" if needless_server(board) else f"The client alone gets {client_alone(board)}."


def leaders(board: Board) -> list[Row]:
    """Return the best defenses within the budgets, unless they only tie with no defense at all."""
    first = [s.row for s in board.ranked if s.row["rank"] == 1 and s.row["status"] == "ranked"]
    return [] if any(row["defense"] == UNDEFENDED for row in first) else first


def _scores(board: Board) -> str:
    score, parts = board.track.ranking, []
    if best := leaders(board):
        rivals = f" (tied with {examples([row['defense'] for row in best[1:]])})" * bool(best[1:])
        value = number(score, best[0][score.name])
        parts.append(f"{value} for the best defense, {best[0]['defense']}{rivals}")
    if board.undefended and board.undefended.is_scored:
        parts.append(f"{number(score, board.undefended.score)} with no defense")
        parts += [f"{number(score, board.guess)} for a guess"] * (board.guess is not None)
    return f"{score.heading} ({score.private} is more private) is {'; '.join(parts)}." * bool(parts)
