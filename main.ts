const { runCli } = await import("./src/cli/main.ts");
Deno.exit(await runCli(Deno.args));
