const INITIAL_CARD_COUNT = 12;
const controls = document.getElementById("controls");
const grid = document.getElementById("cards");
const showAllButton = document.querySelector("#pagination button");
const cards = [...grid.children];
let maxVisibleCount = INITIAL_CARD_COUNT;

function updateGallery() {
  const { search, order, ...filters } = Object.fromEntries(new FormData(controls));
  const searchText = search.trim().toLowerCase();
  const sortKey = order.replace("-", "");
  const sortDirection = order.startsWith("-") ? -1 : 1;
  const matches = cards
    .filter(({ dataset }) =>
      Object.entries(filters).every(([field, value]) => !value || dataset[field] === value) &&
      [dataset.id, dataset.label, dataset.prediction].some((text) => text.toLowerCase().includes(searchText)))
    .sort((a, b) => sortDirection * (a.dataset[sortKey] - b.dataset[sortKey]));
  const visibleCards = matches.slice(0, maxVisibleCount);
  grid.replaceChildren(...visibleCards);
  showAllButton.hidden = visibleCards.length === matches.length;
  document.querySelector("#pagination output").textContent = matches.length
    ? `Showing ${visibleCards.length} of ${matches.length}`
    : "No example matches.";
}

controls.hidden = false;
controls.addEventListener("input", updateGallery);
controls.addEventListener("submit", (event) => event.preventDefault());
showAllButton.addEventListener("click", () => {
  maxVisibleCount = Infinity;
  updateGallery();
});
grid.addEventListener("click", ({ target }) => {
  if (target.matches(".preview")) target.parentElement.classList.toggle("enlarged");
});
updateGallery();
