// The suite imports `fs.globSync`, which came with Node 22, and no server scenario calls it. This lets Node 20 load it.
import { register } from "node:module";

const fs = 'data:text/javascript,export * from "node:fs"; export { default } from "node:fs"; export let globSync';
const hook = `export const resolve = (name, from, next) => next(name === "fs" ? ${JSON.stringify(fs)} : name, from)`;
register(`data:text/javascript,${encodeURIComponent(hook)}`);
