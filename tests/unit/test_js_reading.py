import pytest

from keyrun.define.analysis.js import config, pnpm, sources
from keyrun.define.analysis.js.workspace import matches

PNPM_LOCK = """\
lockfileVersion: '9.0'

catalogs:
  default:
    '@s/kept':
      specifier: ^1
      version: 1.0.0
    other:
      specifier: ^1
      version: 1.0.0

importers:

  .:
    devDependencies:
      other:
        specifier: 'catalog:'
        version: 1.0.0

  p/a:
    dependencies:
      '@s/kept':
        specifier: 'catalog:'
        version: 1.0.0(peer@2.0.0)

packages:

  '@s/kept@1.0.0':
    resolution: {integrity: sha512-kept}

  other@1.0.0:
    resolution: {integrity: sha512-other}

  peer@2.0.0:
    resolution: {integrity: sha512-peer}

  real@3.0.0:
    resolution: {integrity: sha512-real}

snapshots:

  '@s/kept@1.0.0(peer@2.0.0)':
    dependencies:
      renamed: real@3.0.0
    optionalDependencies:
      peer: 2.0.0

  other@1.0.0: {}

  peer@2.0.0: {}

  real@3.0.0: {}
"""


def pruned(text):
    lock = pnpm.parse(text, "pnpm-lock.yaml")
    return lock and pnpm.pruned(lock, {".": set(), "p/a": {"@s/kept"}}, {"@s/kept"})


def test_a_part_of_a_pnpm_lockfile_follows_peers_and_renamed_packages():
    part = pruned(PNPM_LOCK)
    assert all(f"sha512-{name}" in part for name in ("kept", "peer", "real"))
    assert "other" not in part
    assert "  .: {}\n" in part
    assert pruned(f"# Ours\n{PNPM_LOCK}") == part


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("'9.0'", "'10.0'"),
        ("  peer@2.0.0: {}\n", ""),
        ("  peer@2.0.0: {}\n", "<<<<<<< ours\n  peer@2.0.0: {}\n"),
        ("catalogs:", "pnpmfileChecksum: abc\n\ncatalogs:"),
    ],
)
def test_a_pnpm_lockfile_that_is_not_understood_stays_whole(old, new):
    assert pruned(PNPM_LOCK.replace(old, new)) is None


def test_imports_are_found_in_code_and_not_in_messages():
    text = """
        import a, {
          b,
        } from "@s/a/deep"
        export * from './b.js'
        const c = await import(/* a hint */ `./c/${name}.js`)
        jest.mock('d'); require.resolve('e'); await vi.importActual<typeof import('f')>('f')
        import './g.css?inline'
        /** @type {import('h').H} */
        // import 'commented'
        /**
         * import { x } from 'documented'
         */
        warn(
          `Use "import x from 'advised'"`)
    """
    found = sources.Source._make(sources.scan(text)).imports
    assert found == {"@s/a/deep", "./b.js", "./c/", "d", "e", "f", "./g.css", "h"}


def test_a_configuration_gives_its_aliases_and_what_it_loads():
    found = config.config(
        """export default {
          resolve: { alias: [{ find: /^@a\\/(.*)$/, replacement: resolve(__dirname, 'p/a', 'src/$1') }] },
          test: {
            alias: { b: './p/b/index.ts', [computed]: resolve(base, name, 'p/c.ts') },
            include: ['**/*.test.ts'], // or 'commented.ts'
            coverage: { include: ['p/*/src/**'], exclude: ['p/uncovered.ts'] },
            setupFiles: 'setup.ts',
          },
        }""",
        "web/vitest.config.ts",
    )
    assert found.aliases == (("@a/*", "web/p/a/src/*"), ("b", "web/p/b/index.ts"))
    assert found.includes == ("**/*.test.ts",)
    assert found.literals == {"setup.ts", "p/c.ts"}


@pytest.mark.parametrize(
    ("glob", "taken", "left"),
    [
        ("p/*", "p/a", "p/a/b"),
        ("p/**", "p/a/b", "pp/a"),
        ("**/test/**", "p/test", "p/tests"),
        ("{p,q}/a-*", "q/a-b", "r/a-b"),
        ("**/?(*.)+(spec|test).[jt]s?(x)", "p/a.test.tsx", "p/atest.ts"),
    ],
)
def test_globs(glob, taken, left):
    assert matches(taken, [glob])
    assert not matches(left, [glob])
