/** ESLint's recommended rules, for modules that run in a browser. */

import js from "@eslint/js";
import globals from "globals";

export default [js.configs.recommended, { languageOptions: { globals: globals.browser } }];
