"""The built-in ablations, and the paths from which agent CLIs read instructions and skills."""

from evalfleet.records.task import FULL, Ablation

SKILL = "SKILL.md"
# Each CLI has its own name for AGENTS.md. Leaving one would ablate some agents of a grid and not others.
_INSTRUCTIONS = (
    "AGENTS.md AGENTS.override.md AGENT.md CLAUDE.md CLAUDE.local.md GEMINI.md copilot-instructions.md "
    ".github/instructions .claude/rules .cursor/rules .cursorrules .clinerules .windsurf/rules .windsurfrules "
    ".octorules octorules.md"
).split()
AGENT_DIRECTORIES = ".agents .claude .codex .copilot .cursor .gemini .octo .opencode .config/opencode".split()
_SKILLS = [SKILL, ".github/skills", ".opencode/skill", *(f"{directory}/skills" for directory in AGENT_DIRECTORIES)]
_INSTRUCTION_FRAGMENTS = [f"/{name}/" for name in _INSTRUCTIONS + _SKILLS]


def _create_removal(names: list[str]) -> Ablation:
    return Ablation(remove=[f"**/{name}" for name in names])


BUILT_IN_ABLATIONS = {
    FULL: Ablation(),
    "no-agents-md": _create_removal(_INSTRUCTIONS),
    "no-skill": _create_removal(_SKILLS),
    "bare": _create_removal(_INSTRUCTIONS + _SKILLS),
}


def is_instruction(path: str) -> bool:
    """Return whether the workspace `path` is an instruction or skill file, which users vary between runs."""
    enclosed = f"/{path}/"
    return any(name in enclosed for name in _INSTRUCTION_FRAGMENTS)
