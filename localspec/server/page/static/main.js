// data/ holds the conversations and talks to the server, text/ renders a model's words, and views/ is the rest.

import * as composer from "./views/composer.js";
import * as connection from "./views/connection.js";
import * as library from "./views/library.js";
import * as preferences from "./views/preferences.js";
import * as sidebar from "./views/sidebar.js";
import * as transcript from "./views/transcript.js";

for (const view of [preferences, transcript, composer, library, sidebar, connection]) view.start();
