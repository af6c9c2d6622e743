load("@keyrun//common", "handle", "rule_task")

def buck2_test(name: str, *, targets: list[str] = ["//..."], flags: list[str] = [], **fields) -> Task:
    return _buck2_task(name, ["test"] + flags + targets, fields, kind = "test")

def buck2_build(name: str, *, targets: list[str] = ["//..."], flags: list[str] = [], **fields) -> Task:
    return _buck2_task(name, ["build"] + flags + targets, fields)

def _buck2_task(name, arguments, fields, **own):
    if not fields.get("toolchains") and not fields.get("root"):
        fail('keyrun cannot supply Buck2; add toolchains = [host()], or root = oci_root("REF@sha256:…") for an image that has it')
    return rule_task(
        name,
        fields,
        run = ["buck2"] + arguments,
        inputs = [handle(inspect("buck2.inputs", fields.get("workdir", ".")))],
        sharded_run = False,
        cpus = 4,
        memory = "8GiB",
        timeout = "2h",
        **own
    )
